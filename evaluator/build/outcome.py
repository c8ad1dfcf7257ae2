"""The two ways in which compiling can end without a library."""


class Rejected(Exception):
    """The stock build fails, or is sure to. The message is the compiler's output."""


class Unsure(Exception):
    """Only the stock build can tell. The message says why."""
