"""Turns a submission into loadable extensions, with no GPU held."""
