"""The episode table's data. It is a script, because a page opened from a file may not fetch one."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from kernelsweep.analysis.episodes import FAILURES, UNFINISHED, numbers, truths
from kernelsweep.analysis.grouping import TAG, key_column
from kernelsweep.analysis.output.printable import printable
from kernelsweep.analysis.output.wording import model_name, plain
from kernelsweep.analysis.report.catalog import Catalog

_TEXTS = (
    *("episode_id", "run", "variant", "strategy", "device", "level"),
    *("cause", "flags", "review", "kernelbench_correct", "problem_format"),
)
_SCORES = ("speedup", "speedup_vs_compile", "sol_score", "fusion_ratio")
_NUMBERS = ("sample", "turns", "cost_usd", "wall_s")
_OUTCOME_KINDS = dict.fromkeys(FAILURES, "any failure") | dict.fromkeys(UNFINISHED, "unfinished")


def listing_script(catalog: Catalog, counted: Mapping[str, np.ndarray]) -> str:
    """`counted` has the episodes that each of the overview's figures stands for."""
    episodes, scores = catalog.episodes, catalog.groups.scores
    texts = {
        name: _column(map(plain, key_column(episodes, name).to_pylist()))
        for name in dict.fromkeys([*_TEXTS, *catalog.groups.by])
    }
    models = episodes.select(["model", "scripted"]).to_pylist()
    texts["model"] = _column(
        ((plain(row["model"]), model_name(row)) for row in models),
        shown=lambda pair: pair[1],
        matches=lambda pair: pair[:1],
    )
    texts["outcome"] = _column(
        episodes["outcome"].to_pylist(), matches=lambda each: filter(None, (each, _OUTCOME_KINDS.get(each)))
    )
    tags = (tuple(map(plain, each or [None])) for each in episodes["tags"].to_pylist())
    texts[TAG] = _column(tags, shown=" ".join, matches=lambda each: each)
    texts["problem_label"] = _column(catalog.problems[number] for number in scores.problem)
    texts["flagged"] = _column(plain(bool(each)) for each in truths(episodes, "flagged"))
    texts["counted_in"] = _column(
        (row.tobytes() for row in np.column_stack(list(counted.values()))),
        shown=lambda _: "",
        matches=lambda row: (name for name, counts in zip(counted, row, strict=True) if counts),
    )
    values = {name: numbers(episodes, name) for name in _NUMBERS}
    values |= {name: np.where(scores.correct, numbers(episodes, name), np.nan) for name in _SCORES}
    values["tokens"] = numbers(episodes, "tokens_in") + numbers(episodes, "tokens_out")
    data = {
        "pages": catalog.pages,
        "keys": catalog.groups.by,
        "texts": texts,
        "numbers": {name: np.ma.masked_invalid(each).tolist() for name, each in values.items()},
    }
    return f"const EPISODES = {json.dumps(data, separators=(',', ':'), allow_nan=False)};\n"


def _column(
    cells: Iterable[Any],
    shown: Callable[[Any], str] = str,
    matches: Callable[[Any], Iterable[str]] = lambda cell: [cell],
) -> dict[str, Any]:
    """Each distinct cell once: its text, and the values of the column's filter that choose it."""
    positions: dict[Any, int] = {}
    indices = [positions.setdefault(cell, len(positions)) for cell in cells]
    return {
        "shown": [printable(shown(cell)) for cell in positions],
        "matches": [list(matches(cell)) for cell in positions],
        "indices": indices,
    }
