"""Problems and submissions as a caller gives them: a path, or source text."""

import hashlib
import os
from pathlib import Path

from kernelsweep.evaluator.records.device import CPU
from kernelsweep.problems.discovery import read_problem, read_source
from kernelsweep.problems.record import Problem
from kernelsweep.problems.selection import locate
from kernelsweep.problems.sizes import specialise

Source = str | os.PathLike[str]


def as_problem(given: Source, device_type: str) -> Problem:
    if _is_text(given):
        return problem_from_text(str(given), device_type)
    return read_problem(Path(given), device_type)


def as_submission(given: Source) -> str:
    return str(given).removeprefix("\ufeff") if _is_text(given) else read_source(Path(given))


def entry_points_of(problem: Source) -> tuple[str, ...]:
    return as_problem(problem, CPU.type).entry_points


def problem_from_text(text: str, device_type: str) -> Problem:
    source = specialise(text.removeprefix("\ufeff").replace("\r\n", "\n"), device_type, "original")
    return Problem(name=f"problem-{hashlib.sha256(source.encode()).hexdigest()[:8]}", source=source)


def _is_text(given: Source) -> bool:
    """One word, or a line that ends as a Python file's name does, is a path even if nothing is there."""
    if not isinstance(given, str):
        return False
    if "\n" in given or not given:
        return True
    return not (len(given.split()) == 1 or given.lower().endswith(".py") or os.path.exists(locate(given)))
