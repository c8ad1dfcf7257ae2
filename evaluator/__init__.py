"""Builds, isolates, checks, times and profiles submissions."""
