"""What analyze, report and review share: tables that are up to date, and errors that give exit code 2."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from kernelsweep.analysis.errors import AnalysisError, UnreadableTable
from kernelsweep.analysis.tables.ledger import unfinished_stamps
from kernelsweep.analysis.tables.reader import StrPath, find_runs
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.store.journals import Journals

_Result = TypeVar("_Result")


def with_current_tables(paths: Sequence[StrPath], read: Callable[[], _Result]) -> _Result:
    """A crash leaves the tables a little behind the journals. They are rebuilt only when they must be."""
    with usage_errors():
        folders = [run.folder for run in find_runs(paths) if run.folder]
        for folder in filter(_lags, folders):
            update_tables(folder)
        try:
            return read()
        except UnreadableTable:
            if not sum(map(update_tables, folders)):
                raise
        return read()


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except AnalysisError as error:
        raise UsageError(str(error)) from None


def update_tables(folder: Path) -> bool:
    from kernelsweep.sweep.store.directory import repair_tables  # loads the config's schema, which is slow

    return repair_tables(folder)


def _lags(folder: Path) -> bool:
    journals = Journals(folder / "journals")
    stamps = unfinished_stamps(folder) if journals.folder.is_dir() else ()
    return any(journals.size(episode_id) != stamp for episode_id, stamp in stamps)
