triton:
  backend: triton
