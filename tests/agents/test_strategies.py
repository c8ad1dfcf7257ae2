"""Searches over the keyed journal: timing, resuming and caps, for built-in strategies and a stranger's."""

import asyncio
import random
import re
import threading
from pathlib import Path

import pytest

from kernelsweep.agents.events import Reply
from kernelsweep.agents.history import History
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.prices import episode_cost_bound
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.strategies.strategy import Strategy
from kernelsweep.agents.strategy_options import STRATEGIES
from kernelsweep.agents.transcript import conversations
from kernelsweep.analysis.tables.rows import episode_rows
from tests.agents.episodes import Improver, MarkedEvaluator, code, fenced, journaled, play, timed
from tests.agents.provider import failure
from tests.analysis.journals import plan

SEARCHES = ["refine", "best_of_n", "beam", "evolve"]
CAPS = {
    "turns": {"max_turns": 14},
    "tokens": {"max_turns": 40, "max_episode_tokens": 1500},
    "cost": {"max_turns": 40, "max_episode_cost_usd": 1.3},
    "gpu_time": {"max_turns": 40, "max_episode_gpu_s": 11.5},
}


class Nested(Strategy):
    """Branches of uneven length, branches within them, and evaluations that no reply led to."""

    async def run(self, context):
        while True:
            await context.parallel(self.chain, [1, 3, 2])
            await context.parallel(lambda branch, note: branch.evaluate(timed(1, note), context.best), "ab")

    async def chain(self, context, length):
        reply = None
        for _ in range(length):
            reply = await context.ask(f"Try {context.random.random()}.", after=reply)
        await context.parallel(lambda branch, _: branch.propose(branch.best), range(length))


@pytest.fixture
def register(monkeypatch):
    return lambda strategy: monkeypatch.setitem(STRATEGIES._loaded, "mine", strategy)


def search(strategy, pace=0, **options):
    model, evaluator = Improver(pace), MarkedEvaluator()
    outcome, events = asyncio.run(journaled(model, evaluator, strategy=strategy, **options))
    return outcome, events, model.requests


def tree(events):
    columns = ("evaluation_id", "parent_id", "turn", "kernel_code", "speedup", "final", "cumulative_tokens")
    return [[row[name] for name in columns] for row in episode_rows(plan("e"), events)["evaluations"]]


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("strategy", [*SEARCHES, "mine"])
def test_neither_timing_nor_a_stop_changes_the_tree_even_at_a_cap(strategy, cap, register):
    register(Nested())
    outcome, events, requests = search(strategy, **CAPS[cap])
    assert (outcome.status, outcome.stop_reason, outcome.truncated) == ("correct", cap, False)
    assert outcome.damage is None
    for pace in (1, 2):
        _, other, _ = search(strategy, pace, **CAPS[cap])
        assert tree(other) == tree(events)
    for cut in random.Random(0).sample(range(len(other)), 8):
        _, resumed, asked = search(strategy, 3, past=other[:cut], **CAPS[cap])
        assert tree(resumed) == tree(events)
        assert len(asked) == outcome.turns - sum(isinstance(event, Reply) for event in other[:cut])
        assert set(asked) <= set(requests)
    seen = set()
    for evaluation_id, parent_id, *_ in tree(events):
        assert parent_id is None or parent_id in seen
        seen.add(evaluation_id)


@pytest.mark.parametrize("strategy", SEARCHES)
def test_every_search_spends_about_the_same_under_the_same_cap(strategy):
    outcome, events, _ = search(strategy, **CAPS["turns"])
    assert sorted(History(events).turns) == list(range(1, 15))
    outcome, _, _ = search(strategy, **CAPS["tokens"])
    assert 1500 <= outcome.tokens_in + outcome.tokens_out < 1500 + 160  # 160 is the dearest turn
    outcome, _, _ = search(strategy, **CAPS["gpu_time"])
    assert outcome.gpu_s == 13  # twelve measurements of a second each, and the final judgement


def test_branches_are_asked_at_once():
    everyone = threading.Barrier(4, timeout=60)

    def script(request):
        return fenced(timed(1 + everyone.wait()))

    played = play(script, strategy={"name": "beam", "width": 2, "children": 2}, max_turns=8)
    assert (played.outcome.status, played.outcome.turns) == ("correct", 8)


def test_beam_improves_only_its_fastest_and_best_of_n_builds_on_nothing():
    _, events, _ = search({"name": "beam", "width": 2, "children": 3}, max_turns=24)
    nodes = [node for node in tree(events) if node[2]]
    for _, parent_id, turn, *_ in nodes:
        earlier = [node for node in nodes if node[2] <= (turn - 1) // 6 * 6]
        fastest = sorted({node[4] or 0 for node in earlier})[-2:]
        assert [node[4] in fastest for node in earlier if node[0] == parent_id] == [True][: len(earlier)]
    outcome, events, requests = search({"name": "best_of_n", "n": 5})
    assert (outcome.turns, outcome.stop_reason) == (5, "done")
    assert not any("speed=" in request for request in requests)
    assert len(conversations(History(events))) == 5


def test_evolve_keeps_a_different_kernel_over_a_slightly_faster_twin():
    body = "".join(f"same = {line}\n" for line in range(20))
    first = [timed(3) + body, timed(2.9) + body, timed(2.5, "unlike") + "other = 1\n"]

    def script(request):
        attempt = int(re.search(r"# Attempt (\d+)", request.messages[1]["content"])[1])
        return fenced(first[attempt - 1] if attempt <= 3 else code("incorrect"))

    def shown(variety):
        strategy = {"name": "evolve", "population": 2, "children": 3, "variety": variety}
        return str([request.body for request in play(script, strategy=strategy, max_turns=6).requests])

    varied, greedy = shown(0.5), shown(0)
    assert "unlike" in varied and "speed=2.9" not in varied
    assert "unlike" not in greedy and "speed=2.9" in greedy


def test_each_episode_draws_its_own_parents():
    assert tree(search("evolve", seed="a", max_turns=20)[1]) != tree(
        search("evolve", seed="b", max_turns=20)[1]
    )


def test_a_failure_in_one_branch_loses_no_reply_of_the_others():
    def script(request):
        return failure(500) if "# Attempt 2" in request.messages[1]["content"] else fenced(timed(2))

    options = {"strategy": "beam", "max_turns": 4, "model": {"max_retries": 0}}
    failed = play(script, **options)
    assert (failed.outcome.status, failed.outcome.error_cause, failed.outcome.turns) == (
        "error",
        "provider",
        3,
    )
    resumed = play(lambda request: fenced(timed(3)), past=failed.events, **options)
    assert (len(resumed.requests), resumed.outcome.status, resumed.outcome.submitted_turn) == (
        1,
        "correct",
        2,
    )


def test_a_parent_that_overflows_the_context_ends_the_search_with_its_best():
    overflow = failure(400, "This model's maximum context length is 10 tokens.", "context_length_exceeded")
    played = play(
        lambda request: overflow if "speed=" in str(request.body) else fenced(timed(2)), strategy="beam"
    )
    assert (played.outcome.status, played.outcome.stop_reason, played.outcome.truncated) == (
        "correct",
        "context",
        True,
    )


class Raises(Strategy):
    async def run(self, context):
        await context.propose()
        raise KeyError("oops")


class Gathers(Strategy):
    async def run(self, context):
        await asyncio.gather(context.evaluate(timed(1)), context.ask(), context.ask())


class Peeks(Strategy):
    async def run(self, context):
        await context.evaluate(timed(1), action="submit")


class Wanders(Strategy):
    async def run(self, context):
        await context.evaluate(timed(1, random.random()))
        raise KeyError("oops")


@pytest.mark.parametrize(
    ("strategy", "said"),
    [
        (Raises(), "KeyError: 'oops'"),
        (Gathers(), "use context.parallel"),
        (Peeks(), "not submit"),
        (Wanders(), "did something else at step 0.1"),
    ],
)
def test_a_strategys_mistake_is_an_error_of_its_episode_that_names_it(strategy, said, register):
    register(strategy)
    outcome, _, _ = search("mine", past=search("mine")[1])
    assert outcome.status == "error" and said in outcome.error


def test_a_strategy_that_swallows_exceptions_or_never_asks_still_ends_at_a_cap(register):
    class Stubborn(Strategy):
        async def run(self, context):
            while True:
                try:
                    await context.evaluate(timed(1, context.random.random()))
                except Exception:
                    continue

    register(Stubborn())
    outcome, _, _ = search("mine", max_episode_gpu_s=5)
    assert (outcome.status, outcome.stop_reason, outcome.gpu_s) == ("correct", "gpu_time", 6)


@pytest.mark.parametrize("strategy", SEARCHES)
@pytest.mark.parametrize("cap", [{}, {"max_episode_cost_usd": 0.25}, {"max_episode_tokens": 250}])
def test_the_cost_bound_holds_for_a_model_that_is_cheap_at_first_and_then_at_its_longest(strategy, cap):
    class Dearer(Improver):
        async def complete(self, messages, tools):
            tokens = 100 if self.requests else 1
            reply = await super().complete(messages, tools)
            return reply.model_copy(update={"tokens_in": 0, "tokens_out": tokens, "cost_usd": tokens / 1000})

    settings = {"strategy": strategy, "max_turns": 12, **cap}
    outcome, _ = asyncio.run(journaled(Dearer(), MarkedEvaluator(), **settings))
    priced = ModelSettings(id="openai/m", input_price=0, output_price=1000, max_tokens=100)
    assert outcome.cost_usd <= episode_cost_bound(priced, AgentSettings(**settings), "") < 1.21


def test_the_strategy_in_the_docs_works(register):
    names = {}
    exec(
        re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/search.md").read_text(), re.S)[
            0
        ],
        names,
    )
    register(names["Restarts"]())
    outcome, events, _ = search("mine", max_turns=11)
    assert (outcome.status, outcome.stop_reason) == ("correct", "turns")
    assert sorted(History(events).turns) == list(range(1, 12))
