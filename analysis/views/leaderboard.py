"""One row for each group: what was counted, and each metric with its interval and denominator."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kernelsweep.analysis.episodes import UNFINISHED, is_in, numbers, truths
from kernelsweep.analysis.errors import AnalysisError
from kernelsweep.analysis.stats.bootstrap import estimate
from kernelsweep.analysis.stats.metrics import GroupMetric
from kernelsweep.analysis.views.groups import Groups

# Each count's column, and its heading.
COUNTS = {
    "episodes": "Planned",
    "scored_episodes": "Scored",
    "correct_episodes": "Correct",
    "flagged_episodes": "Flagged",
    "unfinished_episodes": "Unfinished",
    "error_episodes": "Error",
    "bad_problem_episodes": "Bad problem",
    "problems": "Problems",
}
TOTALS = {"total_tokens_in": "tokens_in", "total_tokens_out": "tokens_out", "total_cost_usd": "cost_usd"}


def leaderboard(groups: Groups, metrics: Sequence[GroupMetric]) -> pa.Table:
    columns = {name: groups.keys[name] for name in groups.keys.column_names}
    columns |= _counts(groups) | _totals(groups)
    estimates = [estimate([metric.compute(sample) for metric in metrics]) for sample in groups.samples]
    for index, metric in enumerate(metrics):
        for suffix, part in (("", "value"), ("_low", "low"), ("_high", "high"), ("_n", "n")):
            if metric.name + suffix in columns:
                raise AnalysisError(f"the metric {metric.name!r} would replace the column of the same name")
            values = [getattr(row[index], part) for row in estimates]
            columns[metric.name + suffix] = pa.array(values, pa.int64() if part == "n" else pa.float64())
    return pa.table(columns)


def _counts(groups: Groups) -> dict[str, pa.Array]:
    episodes, scores = groups.episodes, groups.scores
    masks = {
        "episodes": np.ones(len(episodes), bool),
        "scored_episodes": scores.scored,
        "correct_episodes": scores.correct,
        "flagged_episodes": scores.scored & truths(episodes, "flagged"),
        "unfinished_episodes": is_in(episodes, "outcome", UNFINISHED),
        "error_episodes": is_in(episodes, "outcome", ["error"]),
        "bad_problem_episodes": is_in(episodes, "outcome", ["bad_problem"]),
    }
    counts = {name: [int(mask[group.rows].sum()) for group in groups.members] for name, mask in masks.items()}
    counts["problems"] = [len(sample.problems) for sample in groups.samples]
    return {name: pa.array(counts[name], pa.int64()) for name in COUNTS}


def _totals(groups: Groups) -> dict[str, pa.Array]:
    """What was spent on every episode, scored or not. A total with an unknown part is unknown."""
    replied = numbers(groups.episodes, "turns") > 0
    totals = {}
    for name, column in TOTALS.items():
        values = numbers(groups.episodes, column)
        counted = replied | ~np.isnan(values)
        parts = (values[group.rows][counted[group.rows]] for group in groups.members)
        sums = np.array([part.sum() if len(part) else np.nan for part in parts])
        total = pa.array(sums, pa.float64(), mask=np.isnan(sums))
        totals[name] = total if column == "cost_usd" else total.cast(pa.int64(), safe=False)
    return totals
