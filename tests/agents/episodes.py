"""Episodes through litellm and a loopback provider. The evaluator reads its verdict off the code."""

import asyncio
import json
import random
import re
from dataclasses import dataclass, field

from kernelsweep.agents.events import Reply, dump_event, load_event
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
from tests.agents.provider import Provider, say

PROBLEM = Problem(name="7_double", source="class Model:\n    forward = lambda self, x: 2 * x\n")
AUDIT = Audit(inputs=["x: float32 [4, 8]"], outputs=["output: float32 [4, 8]"])
CPU = DeviceInfo(
    type="cpu", name="Test CPU", memory_bytes=1 << 30, cache_bytes=1 << 20, processors=2, torch_version="2"
)
GPU = CPU.model_copy(update={"type": "cuda", "name": "Test GPU", "arch": "9.0"})


def code(status, note=""):
    return f"class ModelNew:  # {status} {note}\n    pass\n"


def timed(speedup, note=""):
    """It measures this speedup, and a hundredth less when it is judged, unless it is `fragile` and fails."""
    return code("correct", f"speed={speedup} {note}")


def fenced(source):
    return say(f"Here it is.\n```python\n{source}```\nCall it like this:\n```python\nModelNew()(x)\n```")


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
        if action == "submit" and "fragile" in source:
            status = "incorrect"
        if status not in ("compile_error", "bad_problem") and action not in ("check", "measure", "submit"):
            return Evaluation(action=action, report=f"report of {action}", **spent)
        speed = re.search(r"speed=([\d.]+)", source)
        if status == "correct" and speed and action != "check":
            speedup = float(speed[1]) - (0.01 if action == "submit" else 0)
            times = {"kernel_time_us": 60 / speedup, "ref_time_us": 60.0}
            interval = {"speedup_ci_low": speedup - 0.1, "speedup_ci_high": speedup + 0.1}
            verdict = Verdict(status=status, trials=5, speedup=speedup, **times, **interval)
        elif status == "correct":
            verdict = Verdict(status=status, trials=5, speedup=7.25 if action == "submit" else None)
        else:
            verdict = Verdict(status=status, error=f"the reason for {source}" + "." * 200)
        return Evaluation(action=action, verdict=verdict, **spent)


class Improver:
    """A model in this process. Its reply depends on the request alone, and its delay on `pace`."""

    settings = ModelSettings(id="openai/improver")
    tool_calling = False

    def __init__(self, pace=0):
        self.requests = []
        self._delays = random.Random(pace)

    async def complete(self, messages, tools):
        self.requests.append(request := json.dumps(messages))
        for _ in range(self._delays.randrange(20)):
            await asyncio.sleep(0)
        chance = random.Random(request)
        parent = re.search(r"speed=([\d.]+)", request)
        speedup = round(float(parent[1] if parent else 1) * chance.uniform(0.8, 1.3), 3)
        kernels = [timed(speedup) + f"x = {chance.randrange(3)}\n", code("incorrect", speedup), ""]
        (kernel,) = chance.choices(kernels, [8, 2, 1])
        tokens = chance.randrange(50, 150)
        return Reply(message=fenced(kernel), tokens_in=tokens, tokens_out=10, cost_usd=tokens / 1000)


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


async def journaled(model, evaluator, past=(), audit=AUDIT, gate=None, seed="", **agent):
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
        seed=seed,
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
