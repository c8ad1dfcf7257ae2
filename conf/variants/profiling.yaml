profiling:
  tools: [default, profiling]
