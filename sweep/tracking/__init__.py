"""Logging a sweep's results to MLflow or Weights & Biases as they land."""
