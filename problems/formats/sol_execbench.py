"""SOL-ExecBench's problems: a folder with `definition.json` and `workload.jsonl`."""

import re
import warnings
from pathlib import Path

from pydantic import BaseModel

from kernelsweep.problems.formats.definitions import (
    Argument,
    HarnessRules,
    ToleranceRecord,
    problem_of,
    read_cases,
    read_definition,
)
from kernelsweep.problems.formats.files import FolderFormat, read_json
from kernelsweep.problems.record import Problem
from kernelsweep.problems.workloads import PublishedTimes, Workload

_CARD = "B200"  # the one that the published bounds are for
_WORKLOADS = "workload.jsonl"
_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
_BINARY = re.compile(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked")
_NORM = r"(norm|.*_norm|.*layernorm|.*norm\d*)"
_DECAYS = {"A": "decay", "A_log": "log_decay", "A_cumsum": "summed_decay", "g": "gate"}


class _WorkloadTimes(BaseModel):
    axes: dict[str, int] = {}
    sol_ms: float | None = None
    baseline_latency_ms: float | None = None


class _SolMetadata(BaseModel):
    sol_is_dummy: bool | None = False
    per_workload: list[_WorkloadTimes] = []


class _Metadata(BaseModel):
    subset: str | None = None
    sol: _SolMetadata | None = None


class SolExecBench(FolderFormat):
    members = ("definition.json", _WORKLOADS, "reference.py")

    def find(self, path: Path, problem_set: str) -> list[Path]:
        """A definition with no workloads is an error where it is named, and passed over in a larger tree."""
        folders = super().find(path, problem_set)
        whole = [each for each in folders if (each / _WORKLOADS).exists() or each in (path, path.parent)]
        if partial := [each for each in folders if each not in whole]:
            warnings.warn(
                f"{len(partial)} left out for want of {_WORKLOADS}, such as {partial[0]}", stacklevel=1
            )
        return whole

    def read(self, location: Path, device_type: str, problem_set: str) -> Problem:
        path = location / "definition.json"
        definition = read_definition(path)
        if not (cases := read_cases(location / _WORKLOADS)):
            raise ValueError(f"{location / _WORKLOADS} holds no workload")
        harness = HarnessRules(
            "sum_of_bounds", ToleranceRecord(), zeroes_outputs=True, distribution=_distribution
        )
        problem = problem_of(definition, path, cases, harness)
        beside = location / "metadata.json"
        metadata = read_json(_Metadata, beside) if beside.exists() else _Metadata()
        subset = metadata.subset or location.parent.name
        level = re.fullmatch(r"L(\d)", subset)
        published = metadata.sol.per_workload if metadata.sol and not metadata.sol.sol_is_dummy else []
        labels = {
            "level": int(level[1]) if level else None,
            "tags": (*problem.tags, subset)
            if level or subset in ("Quant", "FlashInfer-Bench")
            else problem.tags,
            "workloads": tuple(_bounded(each, published[at:]) for at, each in enumerate(problem.workloads)),
        }
        return problem.model_copy(update=labels)


def _bounded(workload: Workload, published: list[_WorkloadTimes]) -> Workload:
    """Bounds are listed in the workloads' order. The axes guard against a list that has since been cut."""
    own = next((each for each in published if workload.sizes.items() <= each.axes.items()), None)
    if own is None or own.sol_ms is None or own.baseline_latency_ms is None:
        return workload
    bound = PublishedTimes(card=_CARD, floor_us=own.sol_ms * 1e3, baseline_us=own.baseline_latency_ms * 1e3)
    return workload.model_copy(update={"bound": bound})


def _distribution(name: str, argument: Argument, shape: list[int]) -> str:
    """The harness picks one by the input's name and description. The first that fits is taken."""
    if argument.dtype not in _WIDE_FLOATS or argument.shape is None:
        return "normal"

    def named(pattern: str) -> bool:
        return re.fullmatch(pattern, name) is not None

    said = (argument.description or "").lower()
    square = len(shape) > 1 and shape[-1] == shape[-2]
    fits = {
        "ones": named(f"{_NORM}_weight"),
        "zeros": named(f"{_NORM}_bias"),
        "causal": square
        and (named("(attention|causal)_mask") or ("attention mask" in said and "causal" in said)),
        "binary": named("(x|text|aspect_ratio|drop|attention)_mask")
        or (named(".*_mask") and _BINARY.search(said)),
        "cos": named("cos|cos_cached|rope_cos"),
        "sin": named("sin|sin_cached|rope_sin"),
        "positive": named(r"((.*_)?(r?std|var)|variance)\d*|.*_variance"),
        _DECAYS.get(name, ""): name in _DECAYS,
        "softmax": named("(attn|attention|routing)_weights") or ("softmax" in said and "output" in said),
        "fan_in": len(shape) > 1 and named(r"(weight|.*_(weights?|projs?|weight_matrix))\d*"),
    }
    return next((kind for kind, holds in fits.items() if holds), "normal")
