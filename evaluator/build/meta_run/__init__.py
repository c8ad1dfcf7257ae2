"""Calls a model with no card and no values, so that what it compiles or draws is ready beforehand.

A meta run only fills caches. Whatever it misses is done on the card, and no verdict depends on it.
"""
