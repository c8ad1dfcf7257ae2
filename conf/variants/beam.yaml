# Each round improves the fastest kernels so far.
beam:
  strategy: beam
  max_turns: 12
