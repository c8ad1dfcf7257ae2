# One conversation that measures and improves until its turns are used.
refine:
  strategy: refine
  max_turns: 12
