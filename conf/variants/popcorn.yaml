# Shapes change between trials.
popcorn:
  problem_set: popcorn
