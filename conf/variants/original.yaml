original:
  problem_set: original
