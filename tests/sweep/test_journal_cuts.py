"""A journal cut at any byte resumes to the same end, and buys no journaled reply again."""

import asyncio
import random

import pytest

from kernelsweep.agents.events import Reply, dump_event
from kernelsweep.agents.loop import run_episode
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.protocols import OpenGate
from kernelsweep.agents.scripted import ScriptedModel
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.evaluator.local import LocalWorkers
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.discovery import read_problem
from kernelsweep.sweep.store.journals import Journals


class CountingModel(ScriptedModel):
    asked = 0

    async def complete(self, messages, tools):
        self.asked += 1
        return await super().complete(messages, tools)


def play(folder, evaluator):
    journals, model = Journals(folder), CountingModel(ModelSettings(id="scripted/repairing"))

    async def record(event):
        journals.append("episode", event)

    rules = {"audit": Audit(), "settings": AgentSettings(), "gate": OpenGate()}
    episode = run_episode(
        past=journals.read("episode"), record=record, model=model, evaluator=evaluator, **rules
    )
    return asyncio.run(episode), model.asked


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """One real episode. Its evaluator remembers its answers, which makes every replay quick."""
    folder = tmp_path_factory.mktemp("whole")
    problem = read_problem("builtin/level1/1_swiglu.py", "cpu")
    with LocalWorkers() as workers:
        evaluator = workers.evaluator(problem, EvalSettings(backend="cpp", compile_baseline=False))
        outcome, _ = play(folder, evaluator)
        assert (outcome.status, outcome.turns) == ("correct", 3), outcome
        yield Journals(folder).path("episode").read_bytes(), Journals(folder).read("episode"), evaluator


def whole_events(events, cut):
    kept, end = [], -1
    for event in events:
        end += len(dump_event(event)) + 1
        kept += [event] if end <= cut else []
    return kept


def test_a_cut_at_any_byte_keeps_every_whole_event_and_resumes(played, tmp_path):
    data, events, evaluator = played
    chance = random.Random(0)
    ends = [at for at, byte in enumerate(data) if byte == ord("\n")]
    cuts = {
        0,
        1,
        *(end + near for end in ends for near in (-1, 0, 1, 2)),
        *chance.sample(range(len(data)), 200),
    }
    journals = Journals(tmp_path)
    for cut in sorted(cuts):
        # After a power cut, the rest of the last block can read as zeros.
        zeros = b"\0" * chance.choice([0, 100]) if cut not in ends else b""
        journals.path("episode").write_bytes(data[:cut] + zeros)
        kept = whole_events(events, cut)
        assert journals.read("episode") == kept, cut
        outcome, asked = play(tmp_path, evaluator)
        assert outcome.status == "correct", cut
        assert asked == 3 - sum(isinstance(event, Reply) for event in kept), cut
        resumed = journals.read("episode")
        assert resumed[: len(kept)] == kept and [e.type for e in resumed] == [e.type for e in events], cut
