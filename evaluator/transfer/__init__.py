"""How tensors cross between the judge and a runner: raw bytes in buffers of their own."""
