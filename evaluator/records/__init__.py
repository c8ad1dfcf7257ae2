"""What the evaluator is asked and what it answers. Nothing here imports torch."""
