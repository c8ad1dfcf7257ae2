"""Episodes as chat-format JSONL, for training."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelsweep.agents import transcript
from kernelsweep.agents.events import Message
from kernelsweep.sweep.exchange.stored import StoredEpisode

# Signatures and the like mean something only to the provider that made them.
_PORTABLE = ("role", "content", "reasoning_content")


def write_chats(episodes: Iterable[StoredEpisode], file: Path) -> int:
    """Returns how many episodes it wrote. One with no reply, such as an imported one, has no conversation."""
    count = 0
    with file.open("w", encoding="utf-8") as lines:
        for episode in episodes:
            if damage := episode.outcome.damage:
                print(f"The journal of {episode.planned.episode_id} is damaged: {damage}.", file=sys.stderr)
            elif chats := list(_chats(episode)):
                lines.writelines(json.dumps(chat) + "\n" for chat in chats)
                count += 1
    return count


def _chats(episode: StoredEpisode) -> Iterator[dict[str, object]]:
    """The verdict belongs only to those of a search's branches that wrote the submitted kernel."""
    history, outcome = episode.history, episode.outcome
    if not history.started:
        return
    conversations = transcript.conversations(history)
    ends = history.leaves()
    speedup = outcome.verdict.speedup if outcome.verdict and episode.status == "correct" else None
    for branch, (end, messages) in enumerate(zip(ends, conversations, strict=True)):
        turns = [turn.reply.turn for turn in history.conversation(end)]
        judged = len(ends) == 1 or outcome.submitted_turn in turns
        yield {
            "messages": list(map(_portable, messages)),
            "tools": history.started.tools,
            **episode.identity(),
            "branch": branch,
            "status": episode.status if judged else "not_submitted",
            "speedup": speedup if judged else None,
            "flags": episode.flags if judged else [],
            "review": episode.decision if judged else None,
            "truncated": outcome.truncated,
            "context_trimmed": outcome.context_trimmed,
        }


def _portable(message: Message) -> Message:
    kept: Message = {"content": None} | {name: message[name] for name in _PORTABLE if name in message}
    if message.get("role") == "tool":
        kept["tool_call_id"] = message["tool_call_id"]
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
