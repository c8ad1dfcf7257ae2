"""A run in KernelBench's layout. One of its runs holds one model on one level, so ours becomes several."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.record import Problem
from kernelsweep.problems.selection import problem_id
from kernelsweep.sweep.exchange.kernelbench_in import PROBLEMS_FOLDER, RESULTS_FILE, Place
from kernelsweep.sweep.exchange.kernelbench_verdicts import OUR_CAUSE, OUR_STATUS
from kernelsweep.sweep.exchange.naming import file_name, new_folder
from kernelsweep.sweep.exchange.stored import StoredEpisode

_ERROR_KEYS = {"compile_error": "compilation_error", "crashed": "runtime_error", "timeout": "other_error"}


def write_runs(episodes: Iterable[StoredEpisode], folder: Path) -> int:
    """Returns how many episodes it wrote. Problems without a level are put in level 0."""
    runs = defaultdict(list)
    for episode in episodes:
        planned = episode.planned
        runs[planned.model, planned.variant, planned.problem.level or 0].append(episode)
    ids = _problem_ids(episode.planned.problem for members in runs.values() for episode in members)
    folder.mkdir()
    for (model, variant, level), members in runs.items():
        name = f"{file_name(model)}_{file_name(variant)}_level{level}"
        _write_run(members, level, ids, new_folder(folder, name))
    return sum(map(len, runs.values()))


def _write_run(
    episodes: list[StoredEpisode], level: int, ids: dict[tuple[int, str], int], folder: Path
) -> None:
    problems = folder / PROBLEMS_FOLDER / f"level{level}"
    problems.mkdir(parents=True)
    results = defaultdict(list)
    places = (
        (Place(level, ids[level, each.planned.problem.name], each.planned.sample), each) for each in episodes
    )
    for place, episode in sorted(places, key=lambda pair: pair[0]):
        problem = episode.planned.problem
        title = file_name(re.sub(r"^\d+_", "", problem.name))
        (problems / f"{place.problem_id}_{title}.py").write_bytes(problem.source.encode())
        if episode.outcome.kernel_code is not None:
            (folder / place.file_name).write_bytes(episode.outcome.kernel_code.encode())
        results[str(place.problem_id)].append(_result(episode, place))
    (folder / RESULTS_FILE).write_text(json.dumps(results, indent=2))


def _problem_ids(problems: Iterable[Problem]) -> dict[tuple[int, str], int]:
    """A problem keeps the number in its name. One with none, or with a taken one, gets the next free."""
    labels = sorted({(problem.level or 0, problem.name) for problem in problems})
    owners: dict[tuple[int, int], str] = {}
    for level, name in labels:
        if (number := problem_id(name)) is not None:
            owners.setdefault((level, number), name)
    ids = {(level, name): number for (level, number), name in owners.items()}
    spare = itertools.count(max(ids.values(), default=0) + 1)
    return {label: ids[label] if label in ids else next(spare) for label in labels}


def _result(episode: StoredEpisode, place: Place) -> dict[str, Any]:
    status, verdict = episode.status, episode.outcome.verdict
    metadata: dict[str, Any] = {OUR_STATUS: status, "level": place.level, "flags": episode.flags}
    metadata |= {"episode_id": episode.planned.episode_id, "scripted": episode.planned.scripted}
    if verdict:
        metadata |= {"hardware": verdict.device, "kernelbench_correct": verdict.kernelbench_correct}
        metadata[OUR_CAUSE] = verdict.cause
    if status != "correct" and episode.outcome.error:
        metadata[_ERROR_KEYS.get(status, "correctness_issue")] = episode.outcome.error
    stats = _runtime_stats(verdict) if verdict and status == "correct" else {}
    return {
        "sample_id": place.sample,
        "compiled": status not in ("compile_error", "no_submission"),
        "correctness": status == "correct",
        "metadata": metadata,
        "runtime": stats.get("mean", -1.0),
        "runtime_stats": stats,
    }


def _runtime_stats(verdict: Verdict) -> dict[str, Any]:
    times_us = {"mean": verdict.kernel_time_mean_us, "std": verdict.kernel_time_std_us}
    stats = {name: time / 1000 for name, time in times_us.items() if time is not None}
    return {**stats, "num_trials": verdict.kernel_time_count, "hardware": verdict.device} if stats else {}
