"""The kinds of files that problems come in."""
