"""Metrics, and the bootstrap over problems that gives each its interval."""
