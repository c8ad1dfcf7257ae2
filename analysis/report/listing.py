"""The episode table's data. It is a script, because a page opened from a file may not fetch one."""

import json
from typing import Any

import numpy as np

from kernelsweep.analysis.episodes import numbers, truths
from kernelsweep.analysis.grouping import key_column
from kernelsweep.analysis.output.wording import plain
from kernelsweep.analysis.report.catalog import Catalog
from kernelsweep.evaluator.text import printable

_TEXTS = ("episode_id", "run", "model", "variant", "device", "level", "outcome", "cause", "flags", "review")
_SCORES = ("speedup", "speedup_vs_compile", "sol_score", "fusion_ratio")
_NUMBERS = ("sample", "turns", "cost_usd", "wall_s")


def listing_script(catalog: Catalog) -> str:
    episodes, scores = catalog.episodes, catalog.groups.scores
    texts = {
        name: [plain(value) for value in key_column(episodes, name).to_pylist()]
        for name in dict.fromkeys([*_TEXTS, *catalog.groups.by])
    }
    texts["problem_label"] = [catalog.problems[number] for number in scores.problem]
    texts["flagged"] = [plain(bool(each)) for each in truths(episodes, "flagged")]
    texts["scripted"] = [plain(bool(each)) for each in truths(episodes, "scripted")]
    values = {name: numbers(episodes, name) for name in _NUMBERS}
    values |= {name: np.where(scores.correct, numbers(episodes, name), np.nan) for name in _SCORES}
    values["tokens"] = numbers(episodes, "tokens_in") + numbers(episodes, "tokens_out")
    data = {
        "pages": catalog.pages,
        "keys": catalog.groups.by,
        "texts": {name: _dictionary(column) for name, column in texts.items()},
        "numbers": {
            name: [None if each != each else each for each in column.tolist()]
            for name, column in values.items()
        },
    }
    return f"const EPISODES = {json.dumps(data, separators=(',', ':'), allow_nan=False)};\n"


def _dictionary(column: list[str]) -> dict[str, Any]:
    """Most columns repeat a few values."""
    positions: dict[str, int] = {}
    indices = [positions.setdefault(value, len(positions)) for value in column]
    return {"values": list(positions), "shown": [printable(value) for value in positions], "indices": indices}
