suite: workloads
