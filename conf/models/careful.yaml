careful:
  id: scripted/careful
