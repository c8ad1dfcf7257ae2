"""Turns a submission's `load_inline` calls into libraries, with no GPU held."""
