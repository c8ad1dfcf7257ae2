"""Why episodes did not end `correct`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernelsweep.analysis.episodes import FAILURES, is_in
from kernelsweep.analysis.grouping import problem_labels, split
from kernelsweep.analysis.views.groups import Groups

_UNSCORED = ("error", "bad_problem")


def failures(groups: Groups) -> pa.Table:
    """One row for each group, outcome and cause, the most common first within a group."""
    episodes, scores = groups.episodes, groups.scores
    group = np.zeros(len(episodes), np.int64)
    for number, each in enumerate(groups.members):
        group[each.rows] = number
    rows = np.flatnonzero(is_in(episodes, "outcome", (*FAILURES, *_UNSCORED)))
    failed = episodes.select(["outcome", "cause"]).append_column("group", [group]).take(rows)
    keys, members = split(failed, ["group", "outcome", "cause"])

    labels = problem_labels(episodes, scores.problem)
    problems = [[labels[each] for each in np.unique(scores.problem[rows[part]])] for part in members]
    scored = np.bincount(group[scores.scored], minlength=len(groups.members))[keys["group"].to_numpy()]
    counts = pa.array(map(len, members), pa.int64())

    identity = groups.keys.take(keys["group"])
    table = pa.table(
        {
            **{name: identity[name] for name in identity.column_names},
            "outcome": keys["outcome"],
            "cause": keys["cause"],
            "episodes": counts,
            "scored_episodes": pa.array(scored, pa.int64(), mask=is_in(keys, "outcome", _UNSCORED)),
            "problem_names": pa.array(problems, pa.list_(pa.string())),
        }
    )
    order = pa.table({"group": keys["group"], "episodes": counts})
    return table.take(pc.sort_indices(order, [("group", "ascending"), ("episodes", "descending")]))
