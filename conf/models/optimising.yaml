optimising:
  id: scripted/optimising
