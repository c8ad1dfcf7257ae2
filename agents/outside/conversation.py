"""Where an agent's request fits among the turns that are journaled."""

from dataclasses import dataclass

from kernelsweep.agents.events import Message, Reply
from kernelsweep.agents.history import History, Turn
from kernelsweep.agents.transcript import replayable


@dataclass(frozen=True)
class PlacedRequest:
    # With each earlier reply as the provider gave it, since the agent never sees reasoning to send back.
    messages: list[Message]
    follows: int  # the last turn that it holds, or 0
    outputs: dict[str, str]  # of that turn's calls, by their ids
    prompt: str  # all else that has been added since


def place(history: History, messages: list[Message]) -> PlacedRequest:
    follows, restored = 0, []
    new: list[Message] = []
    for message in messages:
        if message["role"] == "assistant" and (turn := _turn_of(history, message, follows)):
            follows, new = turn.reply.turn, []
            restored.append(replayable(turn.reply, turn.reply.calls))
        else:
            restored.append(message)
            new.append(message)
    asked = {call.id for call in history.turns[follows].reply.calls} if follows else set()
    outputs = {each["tool_call_id"]: each["content"] for each in new if each.get("tool_call_id") in asked}
    prompt = "\n\n".join(each["content"] for each in new if each.get("tool_call_id") not in outputs)
    return PlacedRequest(restored, follows, outputs, prompt)


def _turn_of(history: History, message: Message, follows: int) -> Turn | None:
    """Replies can be alike, so one that continues this conversation goes first, and then the latest."""
    said = _signature(Reply(message=message))
    alike = [turn for turn in history.turns.values() if _signature(turn.reply) == said]
    return max(alike, key=lambda turn: (turn.follows == follows, turn.reply.turn), default=None)


def _signature(reply: Reply) -> tuple[str, list[str | None]]:
    return reply.text.strip(), [call.id for call in reply.calls]
