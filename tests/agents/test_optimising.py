"""Timing feedback, edits, `submit: best`, and starting from a given kernel."""

import asyncio

import pytest

from kernelsweep.agents.events import ToolResult
from kernelsweep.agents.loop import first_request
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.analysis.tables.rows import episode_rows
from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.records.build import Build
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from tests.agents.episodes import (
    AUDIT,
    CPU,
    PROBLEM,
    WRONG,
    Improver,
    MarkedEvaluator,
    code,
    fenced,
    journaled,
    play,
    timed,
)
from tests.agents.provider import call, playback, say
from tests.analysis.journals import plan

FAST, SLOW = timed(3), timed(2)
MEASURING = {"tools": ["default", "measure_kernel"]}
NO_TOOLS = {"model": {"tool_calling": False}}


def calls(tool):
    return lambda source: call(tool, kernel_code=source)


measure = calls("measure_kernel")


def edit(old, new, base=""):
    return say(f"```\n<<<<<<< SEARCH {base}\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n```")


def tables(played):
    return episode_rows(plan("e"), played.events)


@pytest.mark.parametrize(
    ("send", "options"),
    [
        (measure, {"submit": "best", **MEASURING}),
        (calls("run_correctness"), {"submit": "best"}),
        (fenced, {"submit": "best", **NO_TOOLS}),
        (measure, {"strategy": "refine"}),
        (fenced, {"strategy": "refine", **NO_TOOLS}),
    ],
)
def test_fast_then_slower_then_wrong_is_scored_on_the_fast_one_judged_afresh(send, options):
    played = play(playback([send(FAST), send(SLOW), send(WRONG)]), max_turns=3, **options)
    outcome = played.outcome
    assert (outcome.kernel_code, outcome.verdict.speedup, outcome.turns) == (FAST, 2.99, 3)
    assert (outcome.submitted_turn, outcome.fallbacks) == (1, 0)
    assert outcome.truncated == ("strategy" not in options)
    assert [source for action, source, _ in played.evaluator.calls if action == "submit"] == [FAST]


def test_under_submit_last_the_slower_one_is_scored():
    played = play(playback([measure(FAST), measure(SLOW), measure(WRONG)]), max_turns=3, **MEASURING)
    assert (played.outcome.kernel_code, played.outcome.submitted_turn) == (SLOW, 2)


@pytest.mark.parametrize(("own", "scored"), [(WRONG, FAST), (SLOW, FAST), (timed(4), timed(4))])
def test_the_models_own_submission_is_one_candidate_among_the_rest(own, scored):
    played = play(
        playback([measure(FAST), call("submit_kernel", kernel_code=own)]), submit="best", **MEASURING
    )
    assert (played.outcome.kernel_code, played.outcome.stop_reason) == (scored, "submitted")
    assert [action for action, *_ in played.evaluator.calls] == ["measure", "measure", "submit"]


def test_with_no_correct_kernel_the_models_own_is_judged():
    played = play(playback([call("submit_kernel", kernel_code=WRONG)]), submit="best")
    assert (played.outcome.status, played.outcome.kernel_code) == ("incorrect", WRONG)


def test_a_winner_that_fails_its_judgement_gives_way_to_the_next_and_the_row_says_so():
    kernels = [SLOW, timed(9, "fragile"), FAST, timed(8, "fragile")]
    played = play(playback([*map(measure, kernels)]), strategy="refine", max_turns=4)
    (episode,), _, evaluations, _ = tables(played).values()
    assert (episode["status"], episode["speedup"], episode["fallbacks"]) == ("correct", 2.99, 2)
    judged = [(r["parent_id"], r["status"], r["final"]) for r in evaluations if r["action"] == "submit"]
    assert judged == [("2.1", "incorrect", False), ("4.1", "incorrect", False), ("3.1", "correct", True)]
    assert [r["cumulative_tokens"] for r in evaluations] == [120, 240, 360, 480, 480, 480, 480]
    assert [r["cumulative_gpu_s"] for r in evaluations] == [1, 2, 3, 4, 5, 6, 7]


def test_measuring_tells_both_times_the_interval_and_the_best_so_far():
    played = play(playback([measure(FAST), measure(SLOW), measure(WRONG)]), max_turns=3, **MEASURING)
    first, second, third = (result.output for result in played.of(ToolResult))
    for part in ("kernel 1.1", "Time: 20.0 us", "Reference: 60.0 us", "3.000x (interval 2.900 to 3.100)"):
        assert part in first
    assert first.endswith("Best so far: this one.")
    assert second.endswith("Best so far: kernel 1.1, 3.000x.")
    assert "Failed: incorrect" in third and third.endswith("kernel 1.1, 3.000x.")


def test_refine_cannot_be_ended_early_and_is_not_held_to_thirty_calls():
    outcome, _ = asyncio.run(journaled(Improver(), MarkedEvaluator(), strategy="refine", max_turns=45))
    assert (outcome.turns, outcome.stop_reason, outcome.tool_calls > 30) == (45, "turns", True)
    played = play(playback([say("Hm."), measure(FAST)]), strategy="refine", max_turns=2)
    assert "submit_kernel" not in str([request.body for request in played.requests])


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda old, new, **base: call("measure_kernel", edits=[{"old": old, "new": new}], **base), {}),
        (edit, NO_TOOLS),
    ],
)
def test_an_edit_changes_the_last_kernel_or_a_named_one(change, options):
    replies = [
        fenced(timed(2, "a")),
        change("speed=2 a", "speed=1 b"),
        change("speed=2", "speed=5", base="1.1"),
        change("speed=2", "speed=6"),
        change("s", "t"),
        change("a", "b", base="9.9"),
    ]
    played = play(playback(replies), strategy="refine", max_turns=6, **options)
    results = played.of(ToolResult)
    made = [(result.kernel_code, result.parent_id) for result in results]
    assert made == [
        (timed(2, "a"), None),
        (timed(1, "b"), "1.1"),
        (timed(5, "a"), "1.1"),
        *[(None, None)] * 3,
    ]
    assert "occurs 0 times" in results[3].output and "occurs 5 times" in results[4].output
    assert "no kernel 9.9" in results[5].output
    assert played.outcome.kernel_code == timed(5, "a")


@pytest.mark.parametrize("edits", ["a", [1], [{"old": "", "new": "b"}], [{"old": "pass"}], {"old": "a"}])
def test_malformed_edits_go_back_to_the_model(edits):
    played = play(playback([measure(FAST), call("measure_kernel", edits=edits)]), max_turns=2, **MEASURING)
    assert not played.of(ToolResult)[1].ok and "old" in played.of(ToolResult)[1].output


def test_the_default_variant_takes_edits_too():
    mend = call("submit_kernel", edits=[{"old": "incorrect", "new": "correct"}])
    played = play(playback([call("run_correctness", kernel_code=code("incorrect")), mend]))
    assert (played.outcome.status, played.outcome.kernel_code) == ("correct", code("correct"))


@pytest.mark.parametrize("strategy", ["refine", "best_of_n", "beam", "evolve"])
def test_a_start_kernel_is_measured_shown_edited_and_kept_unless_it_is_beaten(strategy):
    options = {"strategy": strategy, "max_turns": 1, "start_kernels": {"7_double": {"code": FAST}}}
    better = play(playback([edit("speed=3", "speed=4")]), **options)
    assert better.last_said(0).count(FAST.strip()) == 1 and "Speedup: 3.000x" in better.last_said(0)
    rows = tables(better)["evaluations"]
    assert [(row["parent_id"], row["speedup"]) for row in rows] == [(None, 3), ("0.1", 4), ("1.1", 3.99)]
    assert (rows[0]["origin"], rows[0]["cumulative_turns"]) == ("start", 0)
    worse = play(playback([fenced(SLOW)]), **options).outcome
    assert (worse.kernel_code, worse.submitted_turn) == (FAST, 0)


def test_a_kernel_of_another_backend_is_there_to_be_translated_and_is_never_submitted():
    start = {"*": {"code": FAST, "backend": "triton"}}
    played = play(playback([fenced(code("incorrect"))]), strategy="refine", max_turns=1, start_kernels=start)
    assert "written for the triton backend. Translate it to cpp" in played.last_said(0)
    assert played.outcome.status == "no_submission"
    assert FAST not in [source for _, source, _ in played.evaluator.calls]


@pytest.mark.parametrize("strategy", ["agent", "beam"])
def test_the_first_request_is_the_one_that_an_episode_sends(strategy):
    model, settings = Improver(), {"strategy": strategy, "max_turns": 1}
    model.tool_calling = True
    messages, tools = asyncio.run(first_request(MarkedEvaluator(), AUDIT, AgentSettings(**settings), model))
    sent = play(playback([fenced(FAST)]), **settings).requests[0].body
    assert (messages, tools, model.requests) == (sent["messages"], sent.get("tools", []), [])


class BusyAtFirst:
    """Workers whose device is too busy to time the first kernel that it gets."""

    def __init__(self):
        self.jobs = []

    async def build(self, order):
        await asyncio.sleep(0)
        return Build()

    async def run(self, job):
        self.jobs.append((job.action, job.source))
        if len(self.jobs) == 1:
            return Evaluation(action=job.action, verdict=Verdict(status="correct"))
        return await MarkedEvaluator().call(job.action, job.source)


def test_a_kernel_that_could_not_be_timed_is_timed_again_before_the_choice():
    evaluator = EpisodeEvaluator(AsyncEvaluator(BusyAtFirst()), PROBLEM, EvalSettings(backend="cpp"), CPU)
    played = play(
        playback([measure(FAST), measure(SLOW)]), evaluator=evaluator, strategy="refine", max_turns=2
    )
    assert "could not be timed" in played.last_said(1)
    assert played.outcome.kernel_code == FAST


def test_branches_that_write_the_same_kernel_share_one_measurement():
    workers = BusyAtFirst()
    workers.jobs.append("an earlier job")
    evaluator = EpisodeEvaluator(AsyncEvaluator(workers), PROBLEM, EvalSettings(backend="cpp"), CPU)
    played = play(playback([fenced(FAST)]), evaluator=evaluator, strategy="beam", max_turns=8)
    assert (workers.jobs[1:], played.outcome.gpu_s) == ([("measure", FAST), ("submit", FAST)], 2)
