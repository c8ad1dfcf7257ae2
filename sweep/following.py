"""A run's events in words, as they reach its journals."""

import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass

from kernelsweep.agents.events import (
    Damaged,
    Discarded,
    Evaluated,
    Event,
    Failed,
    Moved,
    Notice,
    Replanned,
    Reply,
    Started,
    ToolResult,
    Trimmed,
    text_of,
)
from kernelsweep.agents.history import History
from kernelsweep.agents.kernels import describe
from kernelsweep.agents.outcome import outcome_of
from kernelsweep.analysis.output.printable import one_line
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.plan import Episode
from kernelsweep.sweep.store.directory import RunDirectory
from kernelsweep.sweep.store.lock import holder

_POLL_S = 0.5
_SUMMARY_CHARS = 100


@dataclass
class _Followed:
    episode: Episode
    size: int = 0
    seen: int = 0
    finished: bool = False


def follow(run: RunDirectory, episode_id: str | None, earlier: int) -> Iterator[str]:
    """A line for each event of every episode, or all of one episode's text. It ends when they do."""
    followed = [_Followed(each) for each in _episodes(run, episode_id)]
    first = episode_id is None
    while True:
        running = holder(run.path)  # asked first, so that the driver's last events are not missed
        news = [found for each in followed for found in _news(run, each)]
        if episode_id is None:
            news.sort(key=lambda found: found[0])
        for at, episode, head, body in news[max(len(news) - earlier, 0) if first else 0 :]:
            clock = time.strftime("%H:%M:%S", time.localtime(at)) if at else "--:--:--"
            if episode_id is None:
                cell = f"{run.plan.label(episode.model)} {episode.problem.name} {episode.variant}"
                yield one_line(
                    f"{clock} {episode.episode_id[:8]} {cell}: {head} {one_line(body)[:_SUMMARY_CHARS]}"
                )
            else:
                yield f"{clock} {head}\n{textwrap.indent(body, '    ')}".rstrip()
        followed, first = [each for each in followed if not each.finished], False
        if not followed:
            return
        if not running:
            yield f"The sweep is not running, and has {len(followed)} of these episodes left to play."
            return
        time.sleep(_POLL_S)


def _episodes(run: RunDirectory, start: str | None) -> list[Episode]:
    found = [each for each in run.plan.episodes if each.episode_id.startswith((start or "").lower())]
    if start is not None and len(found) != 1:
        raise UsageError(f"{len(found) or 'no'} episodes of {run.path} have an id that starts with {start!r}")
    return found


def _news(run: RunDirectory, followed: _Followed) -> Iterator[tuple[float, Episode, str, str]]:
    key = followed.episode.episode_id
    if (size := run.journals.size(key)) == followed.size:
        return
    events, history = run.journals.read(key), History()
    for number, event in enumerate(events):
        history.add(event)
        if number >= followed.seen:
            yield event.at, followed.episode, *_words(event, history)
    followed.size, followed.seen, followed.finished = size, len(events), history.ending is not None


def _words(event: Event, history: History) -> tuple[str, str]:
    """A heading, and the text under it."""
    match event:
        case Started():
            return "started", "\n\n".join(text_of(message.get("content")) for message in event.messages)
        case Reply():
            calls = ", ".join(call.name for call in event.calls)
            return f"turn {event.turn}{f' calls {calls}' if calls else ''}", event.text
        case ToolResult():
            return (
                f"{event.name} {'ok' if event.ok else 'failed'}",
                f"{event.output}\n\n{event.kernel_code or ''}",
            )
        case Evaluated():
            return f"{event.evaluation.action} of {event.id}", describe(event.evaluation)
        case Notice():
            return "notice", event.text
        case Discarded():
            return f"turn {event.turn} broke off, at about {event.tokens:,} tokens", ""
        case Trimmed():
            return "context trimmed", ""
        case Failed():
            return f"error ({event.cause})", event.error
        case Replanned():
            return "settings changed", ""
        case Moved():
            return f"the run left {event.device.name}", ""
        case Damaged():
            return "journal damaged", event.what
    outcome = outcome_of(history)
    speedup = outcome.counts_as == "correct" and outcome.verdict and outcome.verdict.speedup
    return (
        f"{event.type}: {outcome.counts_as}{f', speedup {speedup:.3g}' if speedup else ''}",
        outcome.error or "",
    )
