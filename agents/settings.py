"""The rules of an episode."""

from dataclasses import dataclass, replace
from typing import Self

from kernelsweep.agents.tools import resolve_tools
from kernelsweep.conf.identity import Affects, setting
from kernelsweep.conf.validation import require_positive

# Raised whenever the packaged prompts change in a way that could change results.
PROMPT_VERSION = 1


@dataclass
class AgentSettings:
    # Names of tool sets and of single tools. `submit_kernel` is always offered.
    tools: list[str] = setting(["default"], Affects.RESULTS)
    max_turns: int = setting(10, Affects.RESULTS)
    max_tool_calls: int = setting(30, Affects.RESULTS)
    max_episode_cost_usd: float | None = setting(None, Affects.RESULTS)
    max_episode_tokens: int | None = setting(None, Affects.RESULTS)
    # In the model, in builds and on the device; waiting is free.
    max_episode_s: float | None = setting(None, Affects.RESULTS)
    prompt: str = setting("", Affects.RESULTS)  # further instructions, added to the task
    # The text of a Jinja template that replaces the packaged task.
    prompt_template: str | None = setting(None, Affects.RESULTS)

    def __post_init__(self) -> None:
        names = [self.tools] if isinstance(self.tools, str) else self.tools
        self.tools = [name.strip().lower() for name in names]
        resolve_tools(self.tools)
        if self.prompt_template is not None:
            from kernelsweep.agents.templating import check_task_template  # jinja2 is slow to import

            check_task_template(self.prompt_template)
        require_positive(
            self, "max_turns", "max_tool_calls", "max_episode_cost_usd", "max_episode_tokens", "max_episode_s"
        )

    def spelt_out(self) -> Self:
        """Settings that mean the same are then equal."""
        return replace(self, tools=[tool.name for tool in resolve_tools(self.tools)])
