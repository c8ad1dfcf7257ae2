"""Answering one tool call. A mistake in the call goes back to the model; any exception is the harness's."""

from collections.abc import Mapping
from typing import Any

from kernelsweep.agents.code_blocks import find_module
from kernelsweep.agents.events import Call, ToolResult
from kernelsweep.agents.outcome import evaluations
from kernelsweep.agents.progress import Progress
from kernelsweep.agents.protocols import Evaluator
from kernelsweep.agents.tools.tool import Answer, Request, Tool
from kernelsweep.agents.transcript import parse_arguments

MAX_OUTPUT_CHARS = 24_000


class _BadCall(Exception):
    pass


async def answer_call(
    call: Call, tools: Mapping[str, Tool], evaluator: Evaluator, progress: Progress
) -> ToolResult:
    code = ""
    try:
        _refuse_if_cut_off(progress)
        if call.name not in tools:
            raise _BadCall(f"There is no tool named {call.name!r}. The tools are {', '.join(tools)}.")
        tool = tools[call.name]
        arguments = _arguments(call, tool)
        options = {name: _choice(tool, name, arguments.get(name)) for name in tool.options}
        code = _code(arguments.get("kernel_code"), progress) if tool.takes_code else ""
    except _BadCall as mistake:
        answer = Answer(str(mistake), ok=False)
    else:
        answer = await tool.run(Request(evaluator, code, options, evaluations(progress.events)))
    return ToolResult(
        turn=len(progress.turns),
        call_id=call.id,
        name=call.name,
        ok=answer.ok,
        output=_clip(answer.text) or "Done.",
        kernel_code=code or None,
        evaluation=answer.evaluation,
    )


def _refuse_if_cut_off(progress: Progress) -> None:
    """A call that was cut short can arrive as valid, empty arguments, which would mean "the last kernel"."""
    turn = progress.turns[-1]
    if turn.reply.finish_reason == "length" and len(turn.results) == len(turn.reply.calls) - 1:
        raise _BadCall("Your reply was cut off at the length limit, so this call was not run. Be briefer.")


def _arguments(call: Call, tool: Tool) -> dict[str, Any]:
    try:
        arguments = parse_arguments(call.arguments)
    except ValueError as error:
        raise _BadCall(f"The arguments must be one JSON object: {error}.") from None
    known = ["kernel_code", *tool.options]
    # Code under another name must not pass for "the last kernel".
    if tool.takes_code and not arguments.get("kernel_code") and (unknown := sorted(arguments.keys() - known)):
        raise _BadCall(f"{tool.name} has no argument {unknown[0]!r}. It takes {', '.join(known)}.")
    return arguments


def _choice(tool: Tool, name: str, value: object) -> str:
    choices = tool.options[name]
    choice = str(value).lower() if value else choices[0]
    if choice not in choices:
        raise _BadCall(f"{name} must be one of {', '.join(choices)}.")
    return choice


def _code(given: object, progress: Progress) -> str:
    if given is not None and not isinstance(given, str):
        raise _BadCall("kernel_code must be a string that holds a whole Python module.")
    if given and given.strip():
        given = given.encode(errors="replace").decode()  # half a surrogate pair cannot be stored
        return (given.lstrip().startswith("```") and find_module(given)) or given
    if code := progress.last_code or find_module(progress.turns[-1].reply.text):
        return code
    raise _BadCall("kernel_code is needed: you have not sent a kernel yet.")


def _clip(text: str) -> str:
    if len(text) <= MAX_OUTPUT_CHARS:
        return text
    head, tail = MAX_OUTPUT_CHARS * 3 // 4, MAX_OUTPUT_CHARS // 4
    return f"{text[:head]}\n[{len(text) - head - tail:,} characters left out]\n{text[-tail:]}"
