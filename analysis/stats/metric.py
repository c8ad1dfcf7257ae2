"""What a metric is. `kernelsweep.plugins` exports it, so this module imports nothing heavy."""

from collections.abc import Mapping
from typing import Any, Literal

# A share counts episodes, so it can be shown as 8/12; a chance is an average of probabilities.
Unit = Literal["share", "chance", "ratio", "score", "count", "usd"]
Average = Literal["mean", "geomean", "median"]


class Metric:
    """One figure for a group of episodes. Score one episode; kernelsweep averages, and adds the interval.

    Register a subclass under `kernelsweep.metrics`. The entry point's name is the metric's name.
    """

    label: str = ""  # its heading; the name if empty
    unit: Unit = "score"  # how it is printed. With "share", scores must be true or false
    average: Average = "mean"  # a median cannot be used with `--compare`

    def score(self, episode: Mapping[str, Any]) -> float | None:
        """`episode` is a scored row of `read_episodes`. None leaves it out of the denominator."""
        raise NotImplementedError("a metric must define score(self, episode)")
