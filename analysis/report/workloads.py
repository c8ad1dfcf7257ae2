"""Each group's result on each workload of each problem."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from kernelsweep.analysis.output.wording import quantity
from kernelsweep.analysis.report.catalog import Catalog
from kernelsweep.analysis.report.heat_map import natural_order, shade_of


@dataclass
class WorkloadTally:
    speedups: list[float] = field(default_factory=list)  # of the episodes that ended correct
    passed: int = 0
    judged: int = 0  # an episode that failed on an earlier workload never reached this one

    @property
    def shade(self) -> int | str:
        if self.speedups:
            return shade_of(statistics.geometric_mean(self.speedups))
        return "failed" if self.judged and not self.passed else "none"

    @property
    def text(self) -> str:
        if self.speedups:
            return quantity(statistics.geometric_mean(self.speedups), "ratio")
        return "passed" if self.passed else "failed" if self.judged else "not reached"


def by_workload(catalog: Catalog, order: list[int]) -> list[tuple[str, dict[str, dict[int, WorkloadTally]]]]:
    """For each problem that has several workloads, each one's results, by the group's place in `order`."""
    scores, column = catalog.groups.scores, catalog.episodes["workloads"]
    several = pc.list_value_length(column).fill_null(0).to_numpy() > 1
    problems: dict[str, dict[str, dict[int, WorkloadTally]]] = defaultdict(dict)
    for place, number in enumerate(order):
        rows = catalog.groups.samples[number].rows
        rows = rows[several[rows]].astype(np.int64)
        for row, workloads in zip(rows, column.take(rows).to_pylist(), strict=True):
            for each in workloads:
                results = problems[catalog.problem(row)].setdefault(each["name"], {})
                result = results.setdefault(place, WorkloadTally())
                if each["status"] is not None:
                    result.judged += 1
                if each["status"] == "correct":
                    result.passed += 1
                if scores.correct[row] and each["speedup"]:
                    result.speedups.append(each["speedup"])
    return sorted(problems.items(), key=lambda item: natural_order(item[0]))
