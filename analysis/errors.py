"""The ways that a question about results can be refused."""


class AnalysisError(ValueError):
    """A bad path, column, filter or metric. The message names the cause."""


class UnreadableTable(AnalysisError):
    """A table is missing or damaged. A run directory's can be rebuilt from its journals."""
