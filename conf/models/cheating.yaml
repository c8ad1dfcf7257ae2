cheating:
  id: scripted/cheating
