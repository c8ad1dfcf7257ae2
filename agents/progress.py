"""Where an episode stands. Everything here is read off the journal, so any prefix of it can be resumed."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from kernelsweep.agents.code_blocks import find_module
from kernelsweep.agents.events import Call, Event, Finished, Imported, Notice, Reply, Started, ToolResult
from kernelsweep.agents.outcome import passed
from kernelsweep.agents.tools import CHECK, SUBMIT


@dataclass
class Turn:
    reply: Reply
    results: list[ToolResult] = field(default_factory=list)
    noticed: bool = False

    @property
    def useless(self) -> str | None:
        """Why the reply led to no call."""
        if self.results:
            return None
        if self.reply.finish_reason == "length":
            return "length"
        return "no_call" if self.reply.text.strip() else "empty"


class Progress:
    def __init__(self, events: Iterable[Event]) -> None:
        self.events: list[Event] = []
        self.turns: list[Turn] = []
        self.started: Started | None = None
        self.finished = False
        self.last_code: str | None = None
        self.last_passed_code: str | None = None
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Started):
            self.started = event
        elif isinstance(event, Reply):
            self.turns.append(Turn(event))
        elif isinstance(event, Notice):
            self.turns[-1].noticed = True
        elif isinstance(event, ToolResult):
            self.turns[-1].results.append(event)
            self.last_code = event.kernel_code or self.last_code
            if passed(event):
                self.last_passed_code = event.kernel_code
        elif isinstance(event, Finished | Imported):
            self.finished = True

    @property
    def tool_calling(self) -> bool:
        return bool(self.started and self.started.tools)

    def ending(self) -> Finished | None:
        """The end that the last tool result brought about, if it did."""
        result = self.turns[-1].results[-1] if self.turns and self.turns[-1].results else None
        if not result or not result.evaluation or not result.evaluation.verdict:
            return None
        submitted = result.kernel_code if result.name == SUBMIT.name else None
        if result.evaluation.verdict.status == "bad_problem":
            return Finished(stop_reason="bad_problem", kernel_code=submitted, evaluation=result.evaluation)
        if submitted:
            return Finished(stop_reason="submitted", kernel_code=submitted, evaluation=result.evaluation)
        return None

    def next_call(self, tools: Collection[str], last_chance: bool) -> Call | None:
        """The first call of the last reply that has no answer yet."""
        if not self.turns:
            return None
        turn = self.turns[-1]
        if calls := turn.reply.calls:
            return calls[len(turn.results)] if len(turn.results) < len(calls) else None
        if turn.results:
            # With no tools a model can neither measure nor submit, so its first kernel that passes is final.
            final = not self.tool_calling and passed(turn.results[-1])
            return Call(id=None, name=SUBMIT.name) if final else None
        if code := find_module(turn.reply.text):
            tool = CHECK if CHECK.name in tools and not last_chance else SUBMIT
            return Call(id=None, name=tool.name, arguments=json.dumps({"kernel_code": code}))
        return None
