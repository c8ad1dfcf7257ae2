"""Episodes through litellm and a loopback provider. The evaluator reads its verdict off the code."""

import asyncio
from dataclasses import dataclass, field

from kernelsweep.agents.events import dump_event, load_event
from kernelsweep.agents.loop import run_episode
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.models import create_model
from kernelsweep.agents.protocols import OpenGate
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.record import Problem
from tests.agents.provider import Provider

PROBLEM = Problem(name="7_double", source="class Model:\n    forward = lambda self, x: 2 * x\n")
AUDIT = Audit(inputs=["x: float32 [4, 8]"], outputs=["output: float32 [4, 8]"])
CPU = DeviceInfo(
    type="cpu", name="Test CPU", memory_bytes=1 << 30, cache_bytes=1 << 20, processors=2, torch_version="2"
)
GPU = CPU.model_copy(update={"type": "cuda", "name": "Test GPU", "arch": "9.0"})


def code(status, note=""):
    return f"class ModelNew:  # {status} {note}\n    pass\n"


GOOD, WRONG, BROKEN = code("correct"), code("incorrect"), code("compile_error")


@dataclass
class MarkedEvaluator:
    settings: EvalSettings = field(default_factory=lambda: EvalSettings(backend="cpp"))
    device: DeviceInfo = CPU
    problem: Problem = PROBLEM
    calls: list = field(default_factory=list)

    async def call(self, action, source="", options=None):
        self.calls.append((action, source, dict(options or {})))
        status = source.split()[3] if source else "correct"
        spent = {"build_s": 2.0, "gpu_s": 1.0, "queue_s": 100.0}
        if status not in ("compile_error", "bad_problem") and action not in ("check", "submit"):
            return Evaluation(action=action, report=f"report of {action}", **spent)
        if status == "correct":
            verdict = Verdict(status=status, trials=5, speedup=7.25 if action == "submit" else None)
        else:
            verdict = Verdict(status=status, error=f"the reason for {source}" + "." * 200)
        return Evaluation(action=action, verdict=verdict, **spent)


@dataclass
class Played:
    outcome: object
    events: list
    requests: list
    evaluator: object

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def last_said(self, request):
        return self.requests[request].messages[-1]["content"]


async def journaled(model, evaluator, past=(), audit=AUDIT, gate=None, **agent):
    """Events come back as a journal would give them, from bytes."""
    events = list(past)

    async def record(event):
        events.append(load_event(dump_event(event)))

    outcome = await run_episode(
        past=list(past),
        record=record,
        model=model,
        evaluator=evaluator,
        audit=audit,
        settings=AgentSettings(**agent),
        gate=gate or OpenGate(),
    )
    return outcome, events


def model_at(provider, **settings):
    anthropic = settings.get("id", "").startswith("anthropic/")
    api_base = provider.url if anthropic else provider.api_base
    return ModelSettings(**{"id": "openai/test", "api_base": api_base, **settings})


def play(script, model=None, evaluator=None, **options):
    evaluator = evaluator or MarkedEvaluator()
    with Provider(script) as provider:
        client = create_model(model_at(provider, **(model or {})))
        outcome, events = asyncio.run(journaled(client, evaluator, **options))
    return Played(outcome, events, provider.requests, evaluator)
