"""Each problem's best kernel, in a folder that stands alone."""

import json
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from kernelsweep.agents.history import History
from kernelsweep.agents.model_settings import model_label
from kernelsweep.analysis.output.printable import one_line
from kernelsweep.evaluator.records.settings import PRECISIONS, EvalSettings
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.exchange.naming import file_name, new_folder
from kernelsweep.sweep.exchange.stored import StoredEpisode

# The modules of `problems` that the script uses, so that it draws inputs exactly as the judge does.
_SUPPORT = ("adapting", "single_rank", "popcorn/__init__", "popcorn/graphs", "popcorn/moe", "popcorn/shapes")
_SCRIPT_SETTINGS = ("device_type", "trials", "atol", "rtol", "tf32", "eval_mode", "cpu_threads")
_PLAIN_RECORD = "from types import SimpleNamespace as Problem\n"  # ours would need pydantic
_README = """\
# Kernels

Each folder holds a problem, its best correct kernel, what was recorded of it (`result.json`), and a script
that checks and times it with torch alone: `python FOLDER/run.py`. Read a kernel before you run it.

| Folder | Model | Device | Precision | Recorded speedup | Flags |
|---|---|---|---|---|---|
"""


class _Contest(NamedTuple):
    """Speedups can be compared only within one."""

    problem: Problem
    device: str
    precision: str


class _Entry(NamedTuple):
    episode: StoredEpisode
    settings: EvalSettings  # of its latest verdict

    @property
    def rank(self) -> tuple[bool, float, float]:
        """A flagged kernel comes after all others. An imported one may have a time and no speedup."""
        verdict = self.episode.outcome.verdict
        assert verdict
        return (
            not self.episode.doubted,
            verdict.speedup or 0.0,
            -(verdict.kernel_time_mean_us or float("inf")),
        )


def write_kernels(episodes: Iterable[StoredEpisode], folder: Path) -> int:
    best: dict[_Contest, _Entry] = {}
    for episode in episodes:
        verdict = episode.outcome.verdict
        if verdict and episode.status == "correct" and episode.outcome.kernel_code is not None:
            entry = _Entry(replace(episode, history=History()), _judged_with(episode))
            precision = entry.settings.precision + ("-tf32" if entry.settings.tf32 else "")
            contest = _Contest(
                episode.planned.problem, verdict.device or entry.settings.device_type, precision
            )
            best[contest] = max(best.get(contest, entry), entry, key=lambda each: each.rank)
    folder.mkdir()
    mixed = len({(contest.device, contest.precision) for contest in best}) > 1
    lines = []
    for contest, entry in best.items():
        problem = contest.problem
        name = file_name(problem.name if problem.level is None else f"level{problem.level}_{problem.name}")
        place = new_folder(
            folder, f"{name}_{file_name(contest.device)}_{contest.precision}" if mixed else name
        )
        facts = _facts(contest, entry)
        _write_folder(place, problem, entry.episode.outcome.kernel_code or "", facts)
        lines.append(_table_row(place.name, facts))
        if entry.episode.doubted:
            print(f"{place.name}: every correct kernel is flagged, and awaits review.", file=sys.stderr)
    (folder / "README.md").write_text(_README + "".join(sorted(lines)), encoding="utf-8")
    return len(best)


def _judged_with(episode: StoredEpisode) -> EvalSettings:
    regrades = episode.history.regrades
    return EvalSettings(**regrades[-1].settings) if regrades else episode.planned.settings


def _facts(contest: _Contest, entry: _Entry) -> dict[str, Any]:
    episode, settings, problem = entry.episode, entry.settings, contest.problem
    verdict = episode.outcome.verdict
    precision = PRECISIONS["native"] if problem.keeps_dtypes else settings.precision_spec
    assert verdict
    return {
        **episode.identity(),
        "label": one_line(model_label(episode.planned.model, episode.planned.scripted)),
        **verdict.model_dump(include={"speedup", "kernel_time_us", "ref_time_us", "flag_details"}),
        "review": episode.decision,
        "awaits_review": episode.doubted,
        "device": contest.device,
        "precision": contest.precision,
        "backend": settings.backend,
        # The rest is for run.py.
        **{name: getattr(settings, name) for name in _SCRIPT_SETTINGS},
        "passes": problem.passes or settings.passes,
        "dtype": precision.dtype,
        "tolerance": precision.tolerance,
        "tolerance_16_bit": (precision if precision.dtype else PRECISIONS["fp16"]).tolerance,
        "workloads": [workload.model_dump(mode="json") for workload in problem.workloads],
        "problem_definition": problem.model_dump(mode="json", exclude={"source", "workloads"}),
    }


def _write_folder(folder: Path, problem: Problem, kernel: str, facts: dict[str, Any]) -> None:
    texts = {
        "problem.py": problem.source,
        "kernel.py": kernel,
        "result.json": json.dumps(facts, indent=1) + "\n",
        "run.py": _packaged("sweep/exchange/standalone/run.py"),
        "support/__init__.py": "",
        "support/record.py": _PLAIN_RECORD,
    }
    for name in _SUPPORT:
        texts[f"support/{name}.py"] = _packaged(f"problems/{name}.py").replace(
            "kernelsweep.problems", "support"
        )
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def _packaged(path: str) -> str:
    return files("kernelsweep").joinpath(path).read_text(encoding="utf-8")


def _table_row(name: str, facts: dict[str, Any]) -> str:
    flags = ", ".join(flag["name"] for flag in facts["flag_details"])
    review = " (awaits review)" if facts["awaits_review"] else " (accepted)" if facts["review"] else ""
    speedup = f"{facts['speedup']:.3g}x" if facts["speedup"] else "not measured"
    cells = [name, facts["label"], facts["device"], facts["precision"], speedup, flags + review]
    return "| " + " | ".join(re.sub(r"[][\\|<>`*&]", r"\\\g<0>", one_line(cell)) for cell in cells) + " |\n"
