"""Finds problem files and reads them. Nothing here runs a problem or imports torch."""

import glob
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernelsweep.problems.record import Problem
from kernelsweep.problems.selection import PROBLEM_SETS, SUITES, ProblemSelection, locate, problem_id
from kernelsweep.problems.sizes import has_jitter_marks, specialise
from kernelsweep.problems.source import read_source

__all__ = ["PROBLEM_SETS", "ProblemSelection", "find_problems", "read_problem", "read_source"]

_LEVEL = re.compile(r"level[ _-]?(\d+)", re.I)
_DEFINES_MODEL = re.compile(r"^\s*(?:class\s+Model\b|Model\s*=)", re.M)
_DEFINES_INPUTS = re.compile(r"^\s*def\s+get_inputs\b", re.M)


def read_problem(path: str | Path, device_type: str, problem_set: str = "original") -> Problem:
    """Raises ValueError for a file that cannot be read. Whether it runs is for the audit to say."""
    file = locate(path)
    source = read_source(file)
    level, folder_set = _place(file)
    return Problem(
        name=_text(file.stem),
        source=specialise(source, device_type, problem_set),
        level=level,
        problem_set=folder_set or (problem_set if has_jitter_marks(source) else None),
    )


def find_problems(selection: ProblemSelection, problem_set: str, device_type: str) -> list[Problem]:
    """Problems by level and id, each with a (name, level, problem_set) of its own.

    `problem_set` picks among the set folders below a path; files outside any set belong to all of them.
    Raises ValueError for a missing path, an unreadable file or an empty result.
    """
    problem_set = problem_set.strip().lower()
    if problem_set not in PROBLEM_SETS:
        raise ValueError(f"problem_set must be one of {', '.join(PROBLEM_SETS)}, not {problem_set!r}")
    paths = selection.paths or SUITES[selection.suite]
    files = [file for path in paths for file in _problem_files(path, problem_set)]
    chosen = [file for file in files if selection.admits(file.stem, _place(file)[0])]
    if not chosen:
        filters = {key: getattr(selection, key) for key in ("levels", "ids", "names")}
        wanted = " and ".join(f"{key} {list(value)}" for key, value in filters.items() if value)
        raise ValueError(f"none of the {len(files)} problems in {', '.join(paths)} matches {wanted}")
    problems = _told_apart({read_problem(file, device_type, problem_set): file for file in chosen})
    return sorted(
        problems, key=lambda p: (p.level or 0, problem_id(p.name) or 0, p.name, p.problem_set or "")
    )


def _problem_files(path: str, problem_set: str) -> list[Path]:
    place = locate(path)
    if place.is_file():
        return [place]
    matches = [place] if place.is_dir() else sorted(map(Path, glob.glob(str(place), recursive=True)))
    if not matches:
        raise ValueError(f"there is no file or folder {path}")
    files = [match for match in matches if match.is_file() and _is_python(match)]
    for folder in filter(Path.is_dir, matches):
        files += _folder_files(folder, problem_set)
    if found := [file for file in files if _looks_like_problem(file)]:
        return found
    raise ValueError(
        f"{path} holds no problem of the set {problem_set}: no .py file there defines Model and get_inputs"
    )


def _folder_files(folder: Path, problem_set: str) -> list[Path]:
    for root in (folder / "KernelBench", folder):
        levels = sorted(child for child in root.glob("level*") if _LEVEL.fullmatch(child.name))
        if root.name == "KernelBench" and levels:
            # A checkout also holds prompt examples, stress copies and stubs that look like problems.
            has_sets = any((level / name).is_dir() for level in levels for name in PROBLEM_SETS)
            homes = [level / problem_set for level in levels] if has_sets else levels
            return [file for home in homes for file in sorted(home.glob("*.py")) if _is_python(file)]
    return list(_walk(folder, problem_set, set()))


def _walk(folder: Path, problem_set: str, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise ValueError(f"cannot read {folder}: {error.strerror}") from error
    for child in children:
        if not child.is_dir():
            if _is_python(child):
                yield child
            continue
        other_set = child.name in PROBLEM_SETS and child.name != problem_set
        foreign = child.name.startswith(("_", ".")) or os.path.exists(child / "pyvenv.cfg")
        if not (other_set or foreign or child.resolve() in seen):
            yield from _walk(child, problem_set, seen)


def _is_python(file: Path) -> bool:
    return file.suffix.lower() == ".py" and not file.name.startswith(("_", "."))


def _looks_like_problem(file: Path) -> bool:
    """Half a problem counts, so that its fault is reported. Submissions and scripts beside it do not."""
    source = read_source(file)
    return bool(
        _DEFINES_MODEL.search(source) or (_DEFINES_INPUTS.search(source) and "ModelNew" not in source)
    )


def _place(file: Path) -> tuple[int | None, str | None]:
    """The level and the set that the file's folders name."""
    level = next(filter(None, (_LEVEL.fullmatch(folder.name) for folder in file.parents[:2])), None)
    return (int(level[1]) if level else None, file.parent.name if file.parent.name in PROBLEM_SETS else None)


def _told_apart(files: dict[Problem, Path]) -> Iterator[Problem]:
    """Different problems with one label get as much of their folder in the name as separates them."""
    namesakes = defaultdict(list)
    for problem in files:
        namesakes[problem.name, problem.level].append(problem)
    for group in namesakes.values():
        if len(group) == 1:
            yield group[0]
            continue
        shared = os.path.commonpath([files[problem].parent for problem in group])
        for problem in group:
            name = files[problem].relative_to(shared).with_suffix("").as_posix()
            yield problem.model_copy(update={"name": _text(name)})


def _text(name: str) -> str:
    """macOS decomposes accents, and a name that is not UTF-8 could not be written to a table."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="replace"))
