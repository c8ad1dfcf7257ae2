"""The one reducer of a journal, for the loop, the run's state, the tables and the exports.

Adding an event takes constant time, and never raises: one that is out of place is noted in `damage`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from kernelsweep.agents.events import (
    BILLED,
    Billed,
    Damaged,
    Discarded,
    Evaluated,
    Event,
    Failed,
    Finished,
    Imported,
    Launched,
    Moved,
    Notice,
    Regraded,
    Replanned,
    Reply,
    Saved,
    SavedFile,
    Started,
    Step,
    ToolResult,
    Trimmed,
)
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation


@dataclass
class Usage:
    """Tokens and cost are None if any reply's are unknown, or if there was no reply."""

    turns: int = 0
    tool_calls: int = 0
    discarded_replies: int = 0
    tokens_in: int | None = None
    tokens_out: int | None = None
    tokens_cached: int | None = None
    tokens_reasoning: int | None = None
    cost_usd: float | None = None
    llm_s: float = 0.0
    llm_wait_s: float = 0.0
    build_s: float = 0.0
    gpu_s: float = 0.0
    queue_s: float = 0.0

    def add_bill(self, bill: Billed) -> None:
        for name in BILLED:
            so_far = getattr(self, name) if self.turns or self.discarded_replies else 0
            more = getattr(bill, name)
            setattr(self, name, None if so_far is None or more is None else so_far + more)
        if isinstance(bill, Reply):
            self.turns += 1
            self.llm_s += bill.llm_s
            self.llm_wait_s += bill.wait_s
        else:
            self.discarded_replies += 1

    def add_turn(self, turn: "Turn") -> None:
        for bill in (*turn.discarded, turn.reply):
            self.add_bill(bill)

    def add_step(self, step: Step) -> None:
        self.tool_calls += isinstance(step, ToolResult)
        if step.evaluation:
            self.build_s += step.evaluation.build_s
            self.gpu_s += step.evaluation.gpu_s
            self.queue_s += step.evaluation.queue_s


@dataclass
class Turn:
    reply: Reply
    follows: int  # the turn before it in its conversation, or 0
    began_s: float
    ended_s: float
    discarded: list[Discarded] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def results(self) -> list[ToolResult]:
        return [step for step in self.steps if isinstance(step, ToolResult)]


def passed(evaluation: Evaluation | None) -> bool:
    """Whether it compared a kernel with the reference, and found it correct."""
    return evaluation is not None and evaluation.action in ("check", "measure", "submit") and evaluation.ok


class History:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.started: Started | None = None
        self.turns: dict[int, Turn] = {}
        self.steps: dict[str, Step] = {}  # by id
        self.discarded: dict[int, list[Discarded]] = defaultdict(list)  # by the turn that was asked for
        self.trims: dict[int, list[Trimmed]] = defaultdict(list)  # by the turn whose request overflowed
        self.ending: Finished | Imported | None = None
        self.final: Step | None = None  # that holds the ending's verdict
        self.regrades: list[Regraded] = []
        # Where they are not the plan's: the settings that each step met, and those of the ending's verdict.
        self.earlier_settings: dict[str, dict[str, Any]] = {}
        self.ended_under: dict[str, Any] | None = None
        self.device: DeviceInfo | None = None  # of the latest result, if not simply the run's
        self.failure: Failed | None = None  # cleared by any later event
        self.damage: list[str] = []
        self.usage = Usage()  # does not include regrading
        self.known_cost_usd, self.known_tokens = 0.0, 0
        self.started_at: float | None = None
        self.elapsed_s = 0.0
        self.last_turn = 0
        self.first_correct_turn: int | None = None
        self.written_in: dict[str, int] = {}  # the first turn of each kernel's code
        self.launches: list[Launched] = []
        self.files: dict[str, SavedFile] = {}  # an outside agent's workspace
        self.saved_bytes = 0
        self.prompts_versions: list[str] = []  # that the model met, oldest first
        self.served_models: set[str] = set()
        self.rules_versions: set[int] = set()  # of the steps' verdicts
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        if isinstance(event, Damaged):
            self.damage.append(event.what)
            return
        if isinstance(event, Replanned):
            self.earlier_settings = dict.fromkeys(self.steps, event.settings) | self.earlier_settings
            self.ended_under = self.ended_under or (event.settings if self.ending else None)
            return
        if isinstance(event, Moved):
            self.device = event.device
            return
        self.failure = event if isinstance(event, Failed) else None
        self.started_at = event.at if self.started_at is None else self.started_at
        version = event.prompts_version if isinstance(event, Started | Reply) else None
        if version and version not in self.prompts_versions:
            self.prompts_versions.append(version)
        match event:
            case Started():
                self.started = self.started or event
            case Reply():
                self._add_reply(event)
            case Discarded():
                self.discarded[event.turn].append(event)
                self._add_bill(event)
            case ToolResult() | Evaluated():
                self._add_step(event)
            case Notice() if turn := self._turn_of(event):
                turn.notices.append(event.text)
            case Trimmed():
                self.trims[event.before_turn].append(event)
            case Launched():
                self.launches.append(event)
            case Saved():
                self._save(event)
            case Finished():
                self._finish(event)
            case Imported():
                self.ending = event
            case Regraded():
                self.regrades.append(event)
                self.device = event.device
        self.elapsed_s = max(self.elapsed_s, event.elapsed_s)

    @property
    def strategy(self) -> str:
        return self.started.strategy if self.started else "agent"

    def judged_with(self, planned: dict[str, Any]) -> dict[str, Any]:
        """The settings of the latest verdict. `planned` are the variant's as they are now."""
        return self.regrades[-1].settings if self.regrades else self.ended_under or planned

    def regraded_kernels(self) -> Iterator[tuple[Regraded, str | None]]:
        """Each regrade, and the kernel that its verdict is about."""
        code = self.ending.kernel_code if self.ending else None
        for regrade in self.regrades:
            code = regrade.kernel_code or code
            yield regrade, code

    def conversation(self, last_turn: int) -> list[Turn]:
        """The turns that lead up to this one, and itself."""
        turns = []
        while turn := self.turns.get(last_turn):
            turns.append(turn)
            last_turn = turn.follows
        return turns[::-1]

    def leaves(self) -> list[int]:
        """The turns that no other follows."""
        return sorted(self.turns.keys() - {turn.follows for turn in self.turns.values()})

    def steps_in_order(self) -> list[Step]:
        """By turn and id, so that the order does not depend on timing. The final judgements come last."""

        def place(step: Step) -> tuple[int, list[tuple[int, str]]]:
            return step.turn or 0, [(len(part), part) for part in step.id.split(".")]

        during = [step for step in self.steps.values() if step.turn is not None]
        return sorted(during, key=place) + [step for step in self.steps.values() if step.turn is None]

    def _add_reply(self, reply: Reply) -> None:
        follows = reply.follows
        if reply.turn in self.turns or not 0 <= follows < reply.turn:
            self.damage.append(f"turn {reply.turn} is repeated or out of place")
            return
        before = self.turns.get(follows)
        if follows and not before:
            self.damage.append(f"turn {follows} is missing")
        # Only `agent` answers every call before its next turn, so only there is a missing result damage.
        runs_all = self.started is not None and self.strategy == "agent"
        if before and runs_all and len(before.results) < len(before.reply.raw_calls):
            self.damage.append(f"a tool result of turn {follows} is missing")
        if before:
            began_s = before.ended_s
        else:
            began_s = 0.0 if reply.turn == 1 else max(reply.elapsed_s - reply.llm_s - reply.wait_s, 0.0)
        discarded = self.discarded.get(reply.turn, [])
        self.turns[reply.turn] = Turn(reply, follows, began_s, max(began_s, reply.elapsed_s), discarded)
        self.last_turn = max(self.last_turn, reply.turn)
        if reply.served_model:
            self.served_models.add(reply.served_model)
        self._add_bill(reply)

    def _add_bill(self, bill: Billed) -> None:
        self.usage.add_bill(bill)
        self.known_cost_usd += bill.charged_usd
        self.known_tokens += bill.tokens

    def _add_step(self, step: Step) -> None:
        has_turn = isinstance(step, ToolResult) or step.turn
        turn = self._turn_of(step) if has_turn else None
        if step.id in self.steps:
            self.damage.append(f"step {step.id} is repeated")
            return
        if step.parent_id is not None and step.parent_id not in self.steps:
            self.damage.append(f"step {step.parent_id} is missing")
            step = step.model_copy(update={"parent_id": None})
        self.steps[step.id] = step
        if step.evaluation and (verdict := step.evaluation.verdict) and verdict.rules_version:
            self.rules_versions.add(verdict.rules_version)
        self.usage.add_step(step)
        if turn:
            turn.steps.append(step)
        if step.kernel_code:
            self._add_kernel(step, step.kernel_code)

    def _add_kernel(self, step: Step, code: str) -> None:
        turn = self.last_turn if step.turn is None else step.turn
        self.written_in[code] = min(turn, self.written_in.get(code, turn))
        if passed(step.evaluation):
            first = self.first_correct_turn
            self.first_correct_turn = turn if first is None else min(first, turn)

    def _save(self, saved: Saved) -> None:
        for name, file in saved.files.items():
            self.files.pop(name, None)
            if file:
                self.files[name] = file
                self.saved_bytes += len(file.base64) * 3 // 4

    def _turn_of(self, event: Step | Notice) -> Turn | None:
        turn = self.turns.get(event.turn or 0)
        if turn:
            turn.ended_s = max(turn.ended_s, event.elapsed_s)
        else:
            self.damage.append(f"turn {event.turn} is missing")
        return turn

    def _finish(self, ending: Finished) -> None:
        if ending.judged_in is not None:
            final = self.steps.get(ending.judged_in)
            if not (final and final.evaluation and final.evaluation.verdict):
                self.damage.append(f"step {ending.judged_in}, with the verdict, is missing")
                return
            self.final, self.ended_under = final, self.earlier_settings.get(final.id)
        self.ending = ending
        if last_turn := self.turns.get(self.last_turn):
            last_turn.ended_s = max(last_turn.ended_s, ending.elapsed_s)
