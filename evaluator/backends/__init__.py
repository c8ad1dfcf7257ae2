"""The languages that kernels are written in. Nothing here imports torch until a runner asks."""
