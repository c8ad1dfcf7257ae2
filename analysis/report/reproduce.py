"""The command that judges an episode's kernel again, as it was judged."""

import hashlib
import json
import shlex
from typing import Any

from kernelsweep.evaluator.records.settings import EvalSettings


def stands_alone(row: dict[str, Any]) -> bool:
    """Whether the reference's source is the whole problem. Workloads and adapters change the digest."""
    source = (row["reference_code"] or "").encode()
    return row["problem_digest"] in (None, hashlib.sha256(source).hexdigest())


def command(row: dict[str, Any], problem_file: str, kernel_file: str) -> str:
    defaults = vars(EvalSettings())
    del defaults["profile_submission"]  # it has no bearing on the verdict
    stored = json.loads(row["settings"] or "{}")
    changed = {name: value for name, value in stored.items() if name in defaults and value != defaults[name]}
    first = {"backend": row["backend"], "precision": row["precision"], "seed": row["seed"]}
    words = ["kernelsweep", "eval", problem_file, kernel_file]
    for name, value in (
        changed | {name: value for name, value in first.items() if value is not None}
    ).items():
        flag = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words += [flag] if isinstance(value, bool) else [flag, text]
    return shlex.join(words)
