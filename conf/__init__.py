"""Packaged Hydra config groups."""
