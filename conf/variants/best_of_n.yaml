# Independent attempts, with no feedback.
best_of_n:
  strategy: best_of_n
  max_turns: 12
