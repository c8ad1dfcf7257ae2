"""The driver decides what runs when, and is the only writer of the run directory."""
