"""Hydra's groups, what the names in a config stand for, and which settings affect results."""
