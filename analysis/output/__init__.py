"""Turns the views into text: a terminal table, JSON, CSV, Markdown or LaTeX."""
