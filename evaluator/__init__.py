"""Builds, isolates, checks, times and profiles submissions. Start at evaluator.py, the front door."""
