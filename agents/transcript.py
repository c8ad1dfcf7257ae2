"""The conversation that a journal stands for."""

import json
import re
from collections.abc import Sequence
from typing import Any

from kernelsweep.agents.events import Event, Message, Notice, Reply, Started, ToolResult, Trimmed

DROPPED_OUTPUT = "[This output was dropped to fit the context.]"
DROPPED_TURNS = "[Your earliest turns were dropped to fit the context.]"
NO_REPLY = "[No reply.]"


def messages(events: Sequence[Event]) -> list[Message]:
    """What the model is sent next. Leave out the Trimmed events to get the whole conversation."""
    trims = [event for event in events if isinstance(event, Trimmed)]
    no_output = max((trim.through_turn for trim in trims), default=0)
    no_turn = max((trim.through_turn for trim in trims if trim.whole_turns), default=0)
    said: list[Message] = []
    for event in events:
        if isinstance(event, Started):
            said += event.messages
            if no_turn:
                _tell(said, DROPPED_TURNS)
        elif not isinstance(event, Reply | ToolResult | Notice) or event.turn <= no_turn:
            continue
        elif isinstance(event, Reply):
            said.append(_replayable(event.message))
        elif isinstance(event, Notice):
            _tell(said, event.text)
        else:
            output = _shorter(event.output) if event.turn <= no_output else event.output
            if event.call_id is None:
                _tell(said, output)
            else:
                said.append({"role": "tool", "tool_call_id": event.call_id, "content": output})
    return said


def next_trim(events: Sequence[Event], turns: int) -> Trimmed | None:
    """The mildest cut that makes the conversation shorter; the last turn is spared for longest."""
    before = messages(events)
    cuts = (
        Trimmed(through_turn=turns - 1),
        Trimmed(through_turn=turns - 1, whole_turns=True),
        Trimmed(through_turn=turns),
    )
    return next((cut for cut in cuts if cut.through_turn > 0 and messages([*events, cut]) != before), None)


def parse_arguments(text: str) -> dict[str, Any]:
    """Raises ValueError unless the text is a JSON object, or empty."""
    try:
        arguments = json.loads(text.strip() or "{}", strict=False)  # models leave newlines unescaped
    except RecursionError:
        raise ValueError("they are nested too deeply") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"they are a {type(arguments).__name__}")
    return arguments


def _shorter(output: str) -> str:
    return min(output, DROPPED_OUTPUT, key=len)


def _tell(said: list[Message], text: str) -> None:
    """Some providers and chat templates refuse a user's message anywhere but after the assistant's."""
    if said[-1]["role"] == "assistant":
        said.append({"role": "user", "content": text})
    else:
        said[-1] = {**said[-1], "content": f"{said[-1]['content']}\n\n{text}"}


def _replayable(message: Message) -> Message:
    """The provider's message, whole, except for what providers produce but refuse to be sent."""
    if message.get("tool_calls"):
        return {**message, "tool_calls": [_replayable_call(call) for call in message["tool_calls"]]}
    return message if (message.get("content") or "").strip() else {**message, "content": NO_REPLY}


def _replayable_call(call: dict[str, Any]) -> dict[str, Any]:
    name = re.sub(r"[^\w-]", "_", call["function"]["name"], flags=re.ASCII)[:64] or "unnamed"
    return {
        **call,
        "function": {**call["function"], "name": name, "arguments": _strict(call["function"]["arguments"])},
    }


def _strict(arguments: str) -> str:
    try:
        parsed = parse_arguments(arguments)
    except ValueError:
        return "{}"
    try:
        json.loads(arguments)
    except ValueError:
        return json.dumps(parsed)
    return arguments
