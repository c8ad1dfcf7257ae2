"""Imports a submission in a confined process, where `load_inline` asks the builder instead of compiling."""
