"""What Python programs hold: an evaluator, and sweeps."""
