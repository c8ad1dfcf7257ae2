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
    is_failure = is_in(episodes, "outcome", (*FAILURES, *_UNSCORED))
    # An episode with several tags is in several groups.
    in_groups = [group.rows[is_failure[group.rows]] for group in groups.members]
    rows = np.concatenate([np.empty(0, np.int64), *in_groups])
    group = np.repeat(np.arange(len(in_groups)), [len(each) for each in in_groups])
    failed = episodes.select(["outcome", "cause"]).take(rows).append_column("group", [group])
    keys, members = split(failed, ["group", "outcome", "cause"])

    labels = problem_labels(episodes, scores.problem)
    problems = [[labels[each] for each in np.unique(scores.problem[rows[part]])] for part in members]
    scored = [len(groups.samples[number].rows) for number in keys["group"].to_pylist()]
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
