"""Episodes as chat-format JSONL, for training."""

import json
from collections.abc import Iterable
from pathlib import Path

from kernelsweep.agents import transcript
from kernelsweep.agents.events import Message, Started, Trimmed
from kernelsweep.sweep.exchange.stored import StoredEpisode

# Signatures and the like mean something only to the provider that made them.
_PORTABLE = ("role", "content", "reasoning_content", "tool_call_id")


def write_chats(episodes: Iterable[StoredEpisode], file: Path) -> int:
    """Returns how many it wrote. An episode with no reply, such as an imported one, has no conversation."""
    count = 0
    with file.open("w", encoding="utf-8") as lines:
        for episode in episodes:
            if episode.outcome.turns and any(isinstance(event, Started) for event in episode.events):
                print(json.dumps(_chat(episode)), file=lines)
                count += 1
    return count


def _chat(episode: StoredEpisode) -> dict[str, object]:
    outcome = episode.outcome
    whole = [event for event in episode.events if not isinstance(event, Trimmed)]
    return {
        "messages": [_portable(message) for message in transcript.messages(whole)],
        "tools": next(event.tools for event in whole if isinstance(event, Started)),
        **episode.identity(),
        "status": episode.status,
        "speedup": outcome.verdict.speedup if outcome.verdict and episode.status == "correct" else None,
        "flags": episode.flags,
        "review": episode.decision,
        "truncated": outcome.truncated,
        "context_trimmed": outcome.context_trimmed,
    }


def _portable(message: Message) -> Message:
    kept: Message = {"content": None} | {name: message[name] for name in _PORTABLE if name in message}
    if calls := message.get("tool_calls"):
        kept["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {name: call["function"][name] for name in ("name", "arguments")},
            }
            for call in calls
        ]
    return kept
