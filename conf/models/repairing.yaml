repairing:
  id: scripted/repairing
