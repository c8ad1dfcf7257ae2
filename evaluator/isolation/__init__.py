"""Starts, confines and ends the processes that run untrusted code."""
