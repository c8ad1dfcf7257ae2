"""The rules of an episode."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from kernelsweep.agents.strategy_options import StrategyOptions, configure
from kernelsweep.agents.tools import load_tool, resolve_tools
from kernelsweep.agents.tools.basic import NOMINATE, SUBMIT
from kernelsweep.agents.tools.measure import MEASURE
from kernelsweep.agents.tools.tool import Tool
from kernelsweep.conf.identity import Affects, setting
from kernelsweep.conf.validation import choice, require_positive
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.problems.record import Problem

EVERY_PROBLEM = "*"
_TOOL_CALLS, _CALLS_A_TURN = 30, 3


class StartKernel(NamedTuple):
    code: str
    backend: str | None = None  # None for the variant's own

    def is_foreign(self, settings: EvalSettings) -> bool:
        """A kernel of another backend is shown for translation, and is neither measured nor submitted."""
        return self.backend not in (None, settings.backend)


def start_key(name: str, level: int | None) -> str:
    return name if level is None else f"{level}/{name}"


@dataclass
class AgentSettings:
    # A name, or a name and options.
    strategy: str | dict[str, Any] = setting("agent", Affects.RESULTS)
    submit: str | None = setting(None, Affects.RESULTS)  # last or best; left out, the strategy's choice
    # Names of tool sets and of single tools. The `agent` strategy always offers `submit_kernel`.
    tools: list[str] = setting(["default"], Affects.RESULTS)
    max_turns: int = setting(10, Affects.RESULTS)
    # Left out, 30; or for a search, which is meant to use all its turns, three a turn if that is more.
    max_tool_calls: int | None = setting(None, Affects.RESULTS)
    max_episode_cost_usd: float | None = setting(None, Affects.RESULTS)
    max_episode_tokens: int | None = setting(None, Affects.RESULTS)
    # In the model, in builds and on the device; waiting is free.
    max_episode_s: float | None = setting(None, Affects.RESULTS)
    max_episode_gpu_s: float | None = setting(None, Affects.RESULTS)
    prompt: str = setting("", Affects.RESULTS)  # further instructions, added to the task
    # The texts of Jinja templates that replace the packaged task and system prompt.
    prompt_template: str | None = setting(None, Affects.RESULTS)
    system_template: str | None = setting(None, Affects.RESULTS)
    examples: list[str] = setting([], Affects.RESULTS)  # texts that replace the backend's example
    # The fields of a StartKernel, by `start_key` or for EVERY_PROBLEM.
    start_kernels: dict[str, dict[str, str]] = setting({}, Affects.RESULTS)

    # The config's loader reads these files into the four settings above, so that a run holds their text.
    prompt_file: str | None = setting(None, Affects.NOTHING)
    system_prompt_file: str | None = setting(None, Affects.NOTHING)
    example_files: list[str] = setting([], Affects.NOTHING)
    start_from: str | None = setting(None, Affects.NOTHING)
    start_backend: str | None = setting(None, Affects.NOTHING)  # that `start_from`'s files are written for

    def __post_init__(self) -> None:
        names = [self.tools] if isinstance(self.tools, str) else self.tools
        self.tools = [name.strip().lower() for name in names]
        for name in self.offered_tools():
            load_tool(name)
        if self.submit is not None:
            self.submit = choice("submit", self.submit, ("last", "best"))
        if self.max_tool_calls is None:
            searching = self.strategy_name != "agent"
            self.max_tool_calls = max(_TOOL_CALLS, _CALLS_A_TURN * self.max_turns if searching else 0)
        require_positive(self, "max_turns", "max_tool_calls", "max_episode_cost_usd", "max_episode_tokens")
        require_positive(self, "max_episode_s", "max_episode_gpu_s")
        if any(
            "code" not in each or each.keys() - StartKernel._fields for each in self.start_kernels.values()
        ):
            raise ValueError("start_kernels must give each problem a code, and at most a backend")

    @property
    def strategy_name(self) -> str:
        return configure(self.strategy)[0]

    @property
    def configured_strategy(self) -> StrategyOptions:
        return configure(self.strategy)[1]

    @property
    def submits_best(self) -> bool:
        return (self.submit or self.configured_strategy.submit) == "best"

    @property
    def first_pass_is_final(self) -> bool:
        """For a model that answers in code blocks, and so cannot say that it is done."""
        return not (self.submits_best or self.start_kernels or MEASURE.name in self.offered_tools())

    def offered_tools(self) -> list[str]:
        return self.configured_strategy.tools(resolve_tools(self.tools))

    def load_tools(self, device: DeviceInfo) -> dict[str, Tool]:
        loaded = [load_tool(name) for name in self.offered_tools()]
        usable = [tool for tool in loaded if device.kind.is_gpu or not tool.needs_gpu]
        return {tool.name: NOMINATE if tool is SUBMIT and self.submits_best else tool for tool in usable}

    def start_kernel(self, problem: Problem) -> StartKernel | None:
        keys = (start_key(problem.name, problem.level), problem.name, EVERY_PROBLEM)
        return next((StartKernel(**self.start_kernels[k]) for k in keys if k in self.start_kernels), None)

    def spelt_out(self) -> Self:
        """With nothing left to a default or a set, either of which a later release may change."""
        name, strategy = configure(self.strategy)
        options = strategy.model_dump(mode="json")
        return replace(
            self,
            strategy={"name": name, **options} if options else name,
            submit=self.submit or strategy.submit,
            tools=resolve_tools(self.tools),
        )
