"""The prompt's part of an episode's id.

It hashes what the packaged templates and tools say under a variant's settings, and not their files: wording
that only other settings bring out leaves it as it was.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
from typing import Any

from kernelsweep.agents import prompts
from kernelsweep.agents.kernels import Kernel
from kernelsweep.agents.limits import Allowance
from kernelsweep.agents.settings import EVERY_PROBLEM, AgentSettings
from kernelsweep.agents.tools import resolve_tools
from kernelsweep.conf.identity import added_since_format_1
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Verdict

FORMAT_1 = 1
# What `_format_1_wording` gave for the prompts that format 1 sent. These are never edited.
_FORMAT_1_DIGESTS = {"cpp": "5fa8aaf17b2f91b0", "cuda": "0e00ab999244a583", "triton": "c63601045c7e3005"}
_FORMAT_1_PRECISIONS = ("fp32", "fp16", "bf16")

_TIMES = {"kernel_time_us": 1.0, "ref_time_us": 2.0, "speedup_ci_low": 1.0, "speedup_ci_high": 3.0}
_VERDICTS = (
    Verdict(status="correct", speedup=2.0, trials=5).model_copy(update=_TIMES),
    Verdict(status="crashed"),
)
_KERNELS = [Kernel("1.1", "CODE", Evaluation(action="measure", verdict=verdict)) for verdict in _VERDICTS]


def prompt_identity(variant: Any) -> int | str:
    """`variant` is both AgentSettings and EvalSettings. One that format 1 could play keeps its value, 1."""
    variant = variant.spelt_out()
    settings = EvalSettings(**{f.name: getattr(variant, f.name) for f in dataclasses.fields(EvalSettings)})
    known = (
        not added_since_format_1(variant)
        and set(variant.tools) <= set(resolve_tools(["all"]))
        and settings.precision in _FORMAT_1_PRECISIONS
        and settings.backend in _FORMAT_1_DIGESTS
    )
    if known and _format_1_wording(settings.backend) == _FORMAT_1_DIGESTS[settings.backend]:
        return FORMAT_1
    # The user's own texts are hashed with the variant, and one kernel brings out the wording for any.
    starts = {EVERY_PROBLEM: {"code": "CODE"}} if variant.start_kernels else {}
    packaged = dataclasses.replace(variant, prompt_template=None, system_template=None, start_kernels=starts)
    return _digest(_wording(packaged, settings))


@functools.cache
def _format_1_wording(backend: str) -> str:
    agents = [AgentSettings(), AgentSettings(tools=["all"], max_turns=1), AgentSettings(tools=["none"])]
    settings = [EvalSettings(backend=backend, precision=precision) for precision in _FORMAT_1_PRECISIONS]
    settings.append(EvalSettings(backend=backend, tf32=True, require_custom_kernel=False, cpu_threads=2))
    return _digest([_wording(*pair) for pair in zip(itertools.cycle(agents), settings)])


def _wording(agent: AgentSettings, settings: EvalSettings) -> list[object]:
    said: list[object] = []
    for either in (False, True):
        task = prompts.Task.sample(settings, shapes_vary=either)
        started = prompts.opening(
            dataclasses.replace(task, start=_KERNELS[0] if either else None), agent, either
        )
        said += [started.messages, started.tools]
        for useless, turns in (("length", 9), ("empty", 2), ("no_call", 1)):
            left = Allowance({"tool_calls": 2 * turns, "turns": turns, "cost": 1.0})
            left.spent["cost"] = 1 / turns
            said.append(prompts.notice(useless, left, task.problem, agent.offered_tools(), either))
    if agent.optimises:
        said += [kernel.feedback for kernel in _KERNELS]
    if not agent.offered_tools():
        said += [prompts.proposal(1, parent, _KERNELS[0], None) for parent in (None, *_KERNELS)]
    return said


def _digest(said: object) -> str:
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()[:16]
