"""The throwaway process that loads a submission and calls it."""
