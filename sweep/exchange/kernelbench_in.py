"""Reading one of KernelBench's `runs/NAME` folders."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError

from kernelsweep.agents.events import Imported
from kernelsweep.evaluator.records.verdict import Status, Verdict
from kernelsweep.problems.source import read_source
from kernelsweep.sweep.errors import UsageError

RESULTS_FILE = "eval_results.json"
OUR_STATUS = "kernelsweep_status"  # in the metadata of a run that we exported
PROBLEMS_FOLDER = "problems"  # inside such a run

_KERNEL_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")
_ERRORS = (
    "compilation_error",
    "cuda_error",
    "gpu_error",
    "runtime_error",
    "correctness_issue",
    "other_error",
    "error",
)


class Place(NamedTuple):
    level: int
    problem_id: int
    sample: int

    @property
    def file_name(self) -> str:
        return f"level_{self.level}_problem_{self.problem_id}_sample_{self.sample}_kernel.py"


class Result(BaseModel):
    """One entry of eval_results.json. Times are in milliseconds, and -1 where there is none."""

    sample_id: int = 0
    compiled: bool
    correctness: bool
    metadata: dict[str, Any] | None = None
    runtime: float | None = None
    runtime_stats: dict[str, Any] | None = None


@dataclass(frozen=True)
class ForeignRun:
    folder: Path
    submissions: dict[Place, Imported]
    results_without_kernel: int


def read_run(folder: Path) -> ForeignRun:
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}")
    matches = ((_KERNEL_FILE.fullmatch(file.name), file) for file in folder.iterdir())
    files = {Place(*map(int, match.groups())): file for match, file in matches if match}
    results = dict(_read_results(folder / RESULTS_FILE))
    levels = {place.level for place in files}
    levels = levels or {
        level for result in results.values() if (level := _exported_level(result)) is not None
    }
    if not levels:
        raise UsageError(f"{folder} holds no file named like {Place(1, 1, 0).file_name}")
    if results and len(levels) > 1:
        raise UsageError(f"{folder} mixes levels, and its {RESULTS_FILE} does not say which a result is of")
    recorded = {Place(min(levels), *key): result for key, result in results.items()}
    submissions = {
        place: _imported(folder, place, file, recorded.get(place)) for place, file in files.items()
    }
    for place, result in recorded.items():
        if place not in files and (result.metadata or {}).get(OUR_STATUS) == "no_submission":
            submissions[place] = Imported(origin=f"{folder.name}/{RESULTS_FILE}", kernel_code=None)
    return ForeignRun(folder, dict(sorted(submissions.items())), len(recorded.keys() - submissions.keys()))


def _exported_level(result: Result) -> int | None:
    """A folder in which no episode submitted has no file name to tell its level."""
    level = (result.metadata or {}).get("level")
    return level if isinstance(level, int) else None


def _read_results(file: Path) -> Iterator[tuple[tuple[int, int], Result]]:
    if not file.exists():
        return
    try:
        table = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON: {error}") from None
    if not isinstance(table, dict):
        raise UsageError(f"{file} must map problem ids to results")
    for key, entries in table.items():
        if not key.isdecimal():
            raise UsageError(f"{file} has the key {key!r}, which is not a problem id")
        for entry in entries if isinstance(entries, list) else [entries]:  # older runs hold one object
            try:
                result = Result.model_validate(entry)
            except ValidationError as error:
                first = error.errors()[0]
                raise UsageError(
                    f"{file}, problem {key}: {' '.join(map(str, first['loc']))}: {first['msg']}"
                ) from None
            yield (int(key), result.sample_id), result


def _imported(folder: Path, place: Place, file: Path, result: Result | None) -> Imported:
    try:
        code = read_source(file)
    except ValueError as error:
        raise UsageError(str(error)) from None
    origin = f"{folder.name}/{place.file_name}"
    return Imported(origin=origin, kernel_code=code, verdict=_verdict(result) if result else None)


def _verdict(result: Result) -> Verdict:
    """KernelBench records a mean time and no reference time, so there is no median and no speedup."""
    metadata, stats = result.metadata or {}, result.runtime_stats or {}
    error = next((str(metadata[name]) for name in _ERRORS if metadata.get(name)), None)
    timed = result.correctness and _microseconds(result.runtime) is not None
    count = stats.get("num_trials")
    their_rule = metadata.get("kernelbench_correct", result.correctness)  # the two differ in our own exports
    return Verdict(
        status=_status(result, metadata, error or ""),
        error=None if result.correctness else error,
        kernelbench_correct=their_rule if isinstance(their_rule, bool) else None,
        kernel_time_mean_us=_microseconds(result.runtime) if timed else None,
        kernel_time_std_us=_microseconds(stats.get("std")) if timed else None,
        kernel_time_count=count if timed and isinstance(count, int) else None,
        device=str(metadata["hardware"]) if metadata.get("hardware") else None,
    )


def _status(result: Result, metadata: dict[str, Any], error: str) -> Status:
    if result.correctness:
        return "correct"
    if metadata.get(OUR_STATUS) in get_args(Status) and metadata[OUR_STATUS] != "correct":
        return metadata[OUR_STATUS]
    if "compilation_error" in metadata:
        return "compile_error"
    if re.search(r"timed out|timeout", error, re.I):
        return "timeout"
    # After an illegal access KernelBench records the kernel as not compiled.
    if metadata.keys() & {"cuda_error", "gpu_error", "runtime_error", "other_error"}:
        return "crashed"
    return "incorrect" if result.compiled else "compile_error"


def _microseconds(milliseconds: object) -> float | None:
    if isinstance(milliseconds, int | float) and 0 <= milliseconds < math.inf:
        return milliseconds * 1000
    return None
