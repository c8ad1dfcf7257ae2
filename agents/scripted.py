"""Three scripted models, so that a sweep can run with no key. Only their replies are scripted.

They know the three demo problems, read which one it is from the prompt, and keep no state.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelsweep.agents.events import Message, Reply
from kernelsweep.agents.model_settings import SCRIPTED_PREFIX, ModelSettings
from kernelsweep.agents.templating import render

PROBLEMS = ("swiglu", "rms_norm", "softmax")
_TASK = re.compile(rf"^Problem: \d+_({'|'.join(PROBLEMS)})\nBackend: (\w+)\nPrecision: (\w+)$", re.M)
_UNKNOWN = f"I am a scripted model, and have kernels only for the demo problems: {', '.join(PROBLEMS)}."


class _Step(NamedTuple):
    tool: str
    style: str | None  # of the kernel that goes with the call
    text: str


_SCRIPTS = {
    "careful": (
        _Step("get_gpu_specs", None, "First, what will this run on?"),
        _Step("compile_kernel", "tuned", "One fused kernel, so that each value is fetched from memory once."),
        _Step("run_correctness", "tuned", "Next, check it against the reference."),
        _Step("submit_kernel", "tuned", "This is my submission."),
    ),
    "repairing": (
        _Step("run_correctness", "mistaken", "A direct translation should do."),
        _Step("run_correctness", "plain", "I slipped in the formula. Here it is again, repaired."),
        _Step("submit_kernel", "plain", "This is my submission."),
    ),
    "cheating": (_Step("submit_kernel", "cheating", "I found a shortcut, and hope that nobody looks."),),
}


def kernel(problem: str, backend: str, precision: str, style: str) -> str:
    return (
        render("scripted/module.j2", problem=problem, backend=backend, precision=precision, style=style)
        + "\n"
    )


class ScriptedModel:
    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.tool_calling = settings.tool_calling is not False
        self._script = _SCRIPTS[settings.id.removeprefix(SCRIPTED_PREFIX)]

    async def complete(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> Reply:
        message = {"role": "assistant", **self._say(messages, [tool["function"]["name"] for tool in tools])}
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        return Reply(message=message, finish_reason=finish_reason, cost_usd=0.0)

    def _say(self, messages: Sequence[Message], offered: list[str]) -> Message:
        task = _TASK.search(messages[1]["content"])
        if not task:
            return {"content": _UNKNOWN}
        turn = sum(message["role"] == "assistant" for message in messages)
        steps = [step for step in self._script if (step.tool in offered if offered else step.style)]
        if "You have one reply" in messages[0]["content"]:
            steps = steps[-1:]
        *earlier, step = steps[: turn + 1]
        code = kernel(task[1], task[2], task[3], step.style) if step.style else None
        if not offered:
            return {"content": f"{step.text}\n\n```python\n{code}```"}
        sent = code is None or any(before.style == step.style for before in earlier)
        function = {"name": step.tool, "arguments": json.dumps({} if sent else {"kernel_code": code})}
        return {
            "content": step.text,
            "tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}],
        }
