import asyncio
import itertools
import random
import time
from collections import Counter, defaultdict

import pytest

from kernelsweep.agents.events import Finished, Reply
from kernelsweep.agents.history import History
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.protocols import Halted
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.config.schema import Budget, Config, Variant
from kernelsweep.sweep.driver.budget import Spending
from kernelsweep.sweep.driver.gate import ModelGate
from kernelsweep.sweep.driver.schedule import Schedule
from kernelsweep.sweep.plan import make_plan
from kernelsweep.sweep.store.state import EpisodeProgress

MODELS = ("fast", "slow")


def scheduled(budget, concurrency=8, clock=lambda: 0.0):
    models = {name: ModelSettings(id=f"openai/{name}") for name in MODELS}
    config = Config(models=models, variants={"v": Variant(max_turns=3)}, samples=50, budget=budget)
    plan = make_plan(config, {"v": [Problem(name="p", source="")]})
    progress_by_id = {episode.episode_id: EpisodeProgress() for episode in plan.episodes}
    spending = Spending(plan, progress_by_id, clock)
    return Schedule(plan.episodes, concurrency, spending), spending, progress_by_id


def test_a_model_that_never_answers_holds_up_no_other():
    schedule, _, _ = scheduled(Budget())
    played = 0
    while fast := [episode for episode in schedule.take(MODELS) if episode.model == "fast"]:
        for episode in fast:
            schedule.ended(episode)
        played += len(fast)
    assert played == 50


@pytest.mark.parametrize("seed", range(20))
def test_a_capped_sweep_stops_balanced_and_within_its_cap(seed):
    chance = random.Random(seed)
    cap = chance.uniform(15, 200)
    schedule, spending, progress_by_id = scheduled(Budget(max_cost_usd=cap), chance.choice([1, 3, 8, 100]))
    finished, histories = Counter(), defaultdict(History)
    while list(schedule.take(MODELS)) or schedule.running:
        running = list(schedule.running.values())
        (episode,) = chance.choices(running, [20 if each.model == "fast" else 1 for each in running])
        progress, history = progress_by_id[episode.episode_id], histories[episode.episode_id]
        reply = Reply(turn=progress.replies + 1, message={}, cost_usd=1.0 if episode.model == "fast" else 3.0)
        history.add(reply)
        progress.update(history)
        spending.add_reply(episode.model, reply)
        if progress.replies == 3:
            history.add(Finished(stop_reason="turns"))
            progress.update(history)
            spending.add_episode(episode)
            schedule.ended(episode)
            finished[episode.model] += 1
    assert finished == dict.fromkeys(MODELS, cap // 12)
    assert "budget.max_cost_usd" in spending.refusal


def test_each_cap_ends_requests_once_it_is_reached():
    _, spending, _ = scheduled(Budget(max_tokens=10))
    spending.add_reply("fast", Reply(message={}, tokens_in=5, tokens_out=4))
    assert spending.reached() is None
    spending.add_reply("slow", Reply(message={}, tokens_in=1, tokens_out=0))
    assert "max_tokens" in spending.reached()
    assert "max_time_s" in scheduled(Budget(max_time_s=60), clock=lambda: 61.0)[1].reached()


def test_the_gate_spaces_requests_and_honours_a_cooldown():
    async def scenario():
        closed = False
        gate = ModelGate(ModelSettings(id="openai/m", requests_per_minute=1200), lambda: closed)

        async def request(cooldown_s=0.0):
            await gate.enter()
            at = time.monotonic()
            gate.leave(cooldown_s)
            return at

        times = await asyncio.gather(request(), request(), request(0.3), request())
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        assert min(gaps) >= 0.045 and gaps[-1] >= 0.3
        closed = True
        with pytest.raises(Halted):
            await gate.enter()

    asyncio.run(scenario())


def test_a_cheap_variant_does_not_pass_for_the_price_of_a_search():
    variants = {"once": Variant(max_turns=1), "search": Variant(strategy="beam", max_turns=50)}
    config = Config({"m": ModelSettings(id="openai/m")}, variants=variants, samples=2, budget=Budget(20))
    plan = make_plan(config, {name: [Problem(name="p", source="")] for name in variants})
    once, search, once_more, _ = plan.episodes
    progress_by_id = {episode.episode_id: EpisodeProgress() for episode in plan.episodes}
    played = [Reply(turn=1, message={}, cost_usd=1.0), Finished(stop_reason="turns")]
    progress_by_id[once.episode_id].update(History(played))
    spending = Spending(plan, progress_by_id, lambda: 0.0)
    assert spending.admits([once_more], [once])
    assert not spending.admits([search], [once_more])
