"""Finished audits on disk, so that a sweep's preflight costs nothing the second time."""

import contextlib
import hashlib
import json
from pathlib import Path

from kernelsweep import __version__
from kernelsweep.conf.identity import Affects, affecting
from kernelsweep.evaluator.isolation.environment import cache_root
from kernelsweep.evaluator.records.atomic_files import write_atomically
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem

_METHOD = 4  # raise it when an audit can find something new
# A missing package, model or gigabyte can be put right without touching the problem.
CIRCUMSTANTIAL = frozenset({"will_not_run", "out_of_memory"})


def entry_for(problem: Problem, settings: EvalSettings, device: DeviceInfo) -> Path:
    key = [
        __version__,
        _METHOD,
        problem.digest,
        affecting(settings, Affects.AUDIT),
        [device.type, device.name, device.memory_bytes, device.torch_version],
    ]
    return cache_root() / "audits" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"


def recall(entry: Path) -> Audit | None:
    try:
        return Audit.model_validate_json(entry.read_bytes())
    except (OSError, ValueError):
        return None


def remember(entry: Path, audit: Audit) -> None:
    """A cache that cannot be written only costs time."""
    if any(finding.name in CIRCUMSTANTIAL for finding in audit.findings):
        return
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, audit.model_dump_json().encode(), sync=False)
