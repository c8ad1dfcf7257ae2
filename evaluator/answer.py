"""A verdict as plain data: what `eval --json` prints, and what the HTTP service answers."""

import json
from typing import Any

from kernelsweep.evaluator.records.job import Evaluation


def as_data(answer: Evaluation) -> dict[str, Any]:
    assert answer.verdict
    beside = {"build_s", "build_path", "gpu_s"} | ({"profile"} if answer.profile else set())
    data = answer.verdict.model_dump() | answer.model_dump(include=beside)
    return json.loads(json.dumps(data), parse_constant=lambda _: None)  # JSON has no Infinity or NaN
