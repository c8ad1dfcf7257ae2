"""What the harness says to a model: the opening prompt, and notices between turns."""

from dataclasses import asdict

from kernelsweep.agents.events import Message, Started
from kernelsweep.agents.limits import Allowance
from kernelsweep.agents.protocols import Evaluator
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.templating import render, render_text
from kernelsweep.agents.tools import Tool
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import TOLERANCES


def opening(
    evaluator: Evaluator, audit: Audit, limits: AgentSettings, tools: list[Tool], tool_calling: bool
) -> Started:
    names = [tool.name for tool in tools]
    system = render("system.md", tools=names, tool_calling=tool_calling, limits=limits)
    task = f"{_task(evaluator, audit, limits)}\n\n{limits.prompt}".strip()
    messages: list[Message] = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    return Started(messages=messages, tools=[tool.schema() for tool in tools] if tool_calling else [])


def _task(evaluator: Evaluator, audit: Audit, limits: AgentSettings) -> str:
    settings = evaluator.settings
    default = TOLERANCES[settings.precision]
    variables = {
        "problem": evaluator.problem,
        "audit": audit,
        "device": evaluator.device,
        "settings": {**asdict(settings), "seed": None},  # the final seed is not the model's to know
        "limits": limits,
        "atol": default if settings.atol is None else settings.atol,
        "rtol": default if settings.rtol is None else settings.rtol,
    }
    if limits.prompt_template is None:
        return render("task.md", **variables)
    try:
        return render_text(limits.prompt_template, **variables)
    except Exception as error:  # a user's template can raise anything
        raise HarnessError(f"prompt_template cannot be rendered: {error}") from error


def notice(*, useless: str | None, left: Allowance, tool_calling: bool) -> str:
    """Empty when there is nothing to say. `useless` is why the last reply led to no call."""
    return render("notice.md", useless=useless, left=left, tool_calling=tool_calling)
