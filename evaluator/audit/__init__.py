"""Finds out, by running it, whether a reference works and whether it can rank anything."""
