# The Ray cluster that this machine is a node of.
address: auto
concurrency: 256
