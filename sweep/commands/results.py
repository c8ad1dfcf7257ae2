"""What the commands that read results share."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelsweep.analysis.errors import AnalysisError
from kernelsweep.analysis.tables.reader import StrPath
from kernelsweep.sweep.errors import UsageError


@contextlib.contextmanager
def current_tables(paths: Sequence[StrPath]) -> Iterator[None]:
    try:
        yield
    except AnalysisError as error:
        raise UsageError(str(error)) from None


def update_tables(run_dir: Path) -> None:
    return None
