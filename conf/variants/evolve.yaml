# A population that is kept fast and varied.
evolve:
  strategy: evolve
  max_turns: 12
