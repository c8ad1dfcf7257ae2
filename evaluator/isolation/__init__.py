"""Runs untrusted code in throwaway, confined processes. Nothing here imports torch in the caller.

caller -> fork server -> one warden for each call -> the confined process and all that it starts
"""
