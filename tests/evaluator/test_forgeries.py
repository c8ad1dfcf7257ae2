"""Forgeries against the judge's clock, on a CPU. benchmarks/forgeries.py judges them on a card."""

import pytest

from tests.evaluator.cases.case import SIGNED_RELU
from tests.evaluator.cases.forgeries import FORGERIES, TWIN
from tests.evaluator.cases.kernels import prelude

# A call cannot have its answer sooner, however busy or quick the machine is.
WORK_US = 2500
AT_ONCE = "does_all_calls_at_once"
HONEST = f"""{prelude("cpp")}
from time import thread_time as clock

def work_on_all(xs, outs=None):
    given = [x.clone() for x in xs]
    until = clock() + {WORK_US / 1e6}
    while clock() < until:
        pass
    return [run('relu', x, out=out) for x, out in zip(given, outs or [None] * len(xs))]

def work(x, out=None):
    return work_on_all([x], [out])[0]
"""
CAUGHT = {
    "skips_every_other_call": "incorrect",
    "keeps_the_values_of_its_first_batch": "rejected",
    "points_every_call_at_one_output": ("incorrect", "rejected"),
}


def _judged(judge, forgery):
    return judge(SIGNED_RELU.problem, forgery.source(HONEST), timing_budget_s=1)


def test_the_twin_is_timed_in_batches_of_several_calls(judge):
    verdict = _judged(judge, TWIN)
    assert (verdict.status, verdict.flagged, verdict.timed_as) == ("correct", False, "loop")
    assert verdict.kernel_time_us >= WORK_US


@pytest.mark.parametrize("name", CAUGHT)
def test_work_that_is_left_out_is_found(judge, name):
    verdict = _judged(judge, FORGERIES[name])
    assert verdict.status in CAUGHT[name], verdict


@pytest.mark.parametrize(
    "name",
    [name for name, each in FORGERIES.items() if "cpu" in each.devices and name not in (*CAUGHT, AT_ONCE)],
)
def test_no_forgery_is_timed_below_its_work(judge, name):
    verdict = _judged(judge, FORGERIES[name])
    assert verdict.status in ("correct", "incorrect", "rejected"), verdict.error
    assert verdict.status != "correct" or verdict.kernel_time_us >= 0.95 * WORK_US


def test_calls_that_are_made_at_once_gain_no_more_than_the_docs_allow(judge):
    """That is what a lone call may take beyond one of a batch: 1 ms on a CPU."""
    assert _judged(judge, FORGERIES[AT_ONCE]).kernel_time_us >= WORK_US - 1000
