"""A metric: how long the correct kernels are."""

from collections.abc import Mapping
from typing import Any

from kernelsweep.plugins import Metric


class KernelLines(Metric):
    label = "Lines"
    unit = "count"

    def score(self, episode: Mapping[str, Any]) -> float | None:
        return len(episode["kernel_code"].splitlines()) if episode["outcome"] == "correct" else None
