"""What is known of an episode before it starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem


@dataclass(frozen=True)
class PlannedEpisode:
    episode_id: str
    model: str
    model_id: str
    scripted: bool
    problem: Problem
    variant: str
    sample: int
    settings: EvalSettings
    max_turns: int | None
    device: DeviceInfo | None = None  # the one that the sweep runs on; a verdict names its own
    audit: Audit | None = None
    strategy: str = "agent"
    submit: str = "last"
    # Of an ablation: each key's value, and the names that the model and the variant had before it.
    factors: Mapping[str, object] = field(default_factory=dict)
    base_model: str | None = None
    base_variant: str | None = None
    redos: int = 0
    unknown_settings: Mapping[str, object] = field(default_factory=dict)  # stored, and since removed

    @property
    def stored_settings(self) -> dict[str, Any]:
        return {**vars(self.settings), **self.unknown_settings}
