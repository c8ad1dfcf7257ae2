"""The ways a command can end early."""

FINISHED, UNFINISHED, BAD_USAGE = 0, 1, 2


class UsageError(Exception):
    """Bad usage, config or input. The message names the cause, and the exit code is 2."""
