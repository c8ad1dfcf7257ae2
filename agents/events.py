"""An episode's journal: one JSON object a line, told apart by `type`. `history.History` is its one reader.

    a played episode    Started (Reply | Discarded | Step | Notice | Trimmed | Failed)* Finished
    an outside agent's  the same, with Launched and Saved among them
    an imported one     Imported
    and then            (Regraded | Moved)*
    at any point        Replanned

Branches run at once, so the order of lines depends on timing, and keys do not: a reply's key is its turn, and
a tool result's or an evaluation's is its id. A field may be added with a default. Any other change needs a
new FORMAT_VERSION, and a step in `analysis/migration.py`.
"""

import json
import time
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, TypeAdapter

from kernelsweep import __version__
from kernelsweep.evaluator.records.base import Record
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.rules import RULES_VERSION
from kernelsweep.evaluator.records.verdict import Verdict

FORMAT_VERSION = 3  # of a run directory: its manifest, and each line of its journals

Message = dict[str, Any]  # in the OpenAI chat format, with whatever else the provider put in it

# A cap that an episode reached, or a conversation that no longer fits the model.
Limit = Literal["turns", "tool_calls", "cost", "tokens", "time", "gpu_time", "context"]
# "done" is a strategy that returned by itself.
StopReason = Literal["submitted", "done", "bad_problem", Limit]

# `merge` adds this and a number to the id of an episode that another run has also played.
REPLAY_MARK = "-play"

OUTSIDE = "outside"  # as Started's strategy: an outside agent plays

# A negative or absurd figure from a provider is stored as unknown, so that it cannot spoil a total.
_Plausible = AfterValidator(lambda value: value if value is not None and 0 <= value < 2**53 else None)
_Count = Annotated[int | None, _Plausible]
_Dollars = Annotated[float | None, _Plausible]
BILLED = ("tokens_in", "tokens_out", "tokens_cached", "tokens_reasoning", "cost_usd")


class _Event(Record):
    format_version: int = FORMAT_VERSION
    at: float = Field(default_factory=time.time)  # seconds since the epoch
    # How long the episode had run by then. The time between a stop and a resume is left out.
    elapsed_s: float = 0.0


class Started(_Event):
    """The prompt exactly as it was sent, so that a resumed episode never renders it again."""

    type: Literal["started"] = "started"
    messages: list[Message]
    tools: list[dict[str, Any]] = Field(default_factory=list)  # schemas; none if it answers with code blocks
    strategy: str = "agent"
    prompts_version: str | None = None
    version: str = __version__  # of kernelsweep


class ToolCall(Record):
    id: str | None  # None when the harness made the call, for a code block in a reply
    name: str
    arguments: str = "{}"  # as the model wrote them, which may not be JSON


class Billed(_Event):
    """What a request for a turn used. Turns count from 1."""

    turn: int = 0
    tokens_in: _Count = None  # cached ones included
    tokens_out: _Count = None  # reasoning included
    tokens_cached: _Count = None
    tokens_reasoning: _Count = None
    cost_usd: _Dollars = None
    # Our own count where the provider gave none: for budgets, and never for results.
    estimated_tokens: _Count = None
    estimated_cost_usd: _Dollars = None

    @property
    def tokens(self) -> int:
        """Input and output together, as budgets count them."""
        return (self.tokens_in or 0) + (self.tokens_out or 0) + (self.estimated_tokens or 0)

    @property
    def charged_usd(self) -> float:
        """As budgets count it. An unknown price adds nothing."""
        return (self.cost_usd or 0.0) + (self.estimated_cost_usd or 0.0)

    def plus(self, other: "Billed | None") -> Self:
        """With another request's bill added. An unknown figure of its own stays unknown."""
        if other is None:
            return self
        if self.tokens_in is None:
            tokens, cost = self.tokens + other.tokens, self.charged_usd + other.charged_usd
            return self.model_copy(update={"estimated_tokens": tokens, "estimated_cost_usd": cost})
        known = (name for name in BILLED if getattr(self, name) is not None)
        return self.model_copy(update={n: getattr(self, n) + (getattr(other, n) or 0) for n in known})


class Discarded(Billed):
    """A reply that was begun, and so billed, but broke off. What the provider did not report is estimated."""

    type: Literal["discarded"] = "discarded"


class Reply(Billed):
    """One turn's answer from the model."""

    type: Literal["reply"] = "reply"
    follows: int = 0  # the turn whose conversation it continues; 0 for one that starts at the task
    prompt: str = ""  # what the strategy added to that conversation
    prompts_version: str | None = None  # when it was asked for, which after an upgrade is not Started's
    message: Message
    # The provider's word, except "refusal" (a refusal or a content filter) and "malformed_call".
    finish_reason: str | None = None
    llm_s: float = 0.0  # the request that succeeded
    wait_s: float = 0.0  # rate limits, failed requests and backoff before it
    retries: int = 0
    # As they reached the provider. None where the request left them to the provider's default.
    reasoning_effort: str | None = None
    max_tokens: int | None = None
    served_model: str | None = None  # as the provider's answer named it, which need not be the one asked for

    @property
    def text(self) -> str:
        return text_of(self.message.get("content"))

    @property
    def reasoning(self) -> str:
        return text_of(self.message.get("reasoning_content"))

    @property
    def void(self) -> bool:
        """Whether it was refused or malformed, so that none of its calls or code may be run."""
        return self.finish_reason in ("refusal", "malformed_call")

    @property
    def calls(self) -> list[ToolCall]:
        """Its tool calls, each with a unique id and text arguments, whatever JSON the provider sent."""
        calls: dict[str, ToolCall] = {}
        for number, call in enumerate(self.raw_calls):
            function = call["function"] if isinstance(call.get("function"), dict) else {}
            name, arguments = function.get("name"), function.get("arguments")
            call_id = text_of(call.get("id")) or f"call_{self.turn}_{number}"
            while call_id in calls:
                call_id += f"_{number}"
            if not isinstance(arguments, str):
                arguments = "" if arguments is None else json.dumps(arguments)
            calls[call_id] = ToolCall(id=call_id, name=text_of(name), arguments=arguments)
        return list(calls.values())

    @property
    def raw_calls(self) -> list[dict[str, Any]]:
        listed = self.message.get("tool_calls")
        if self.void or not isinstance(listed, list):
            return []
        return [call for call in listed if isinstance(call, dict)]


def text_of(content: object) -> str:
    """A message's content is a string, or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(
            text_of(block.get("text") if isinstance(block, dict) else block) for block in content
        )
    return "" if content is None else str(content)


class ToolResult(_Event):
    """The answer to one call. A reply's calls are answered in their order."""

    type: Literal["tool_result"] = "tool_result"
    id: str
    parent_id: str | None = None  # of the evaluation whose kernel this one was made from
    turn: int
    call_id: str | None = None
    name: str
    ok: bool
    output: str  # what the model was shown
    kernel_code: str | None = None  # what the tool worked on, also where the call left it out
    evaluation: Evaluation | None = None  # None when the evaluator was not needed


class Evaluated(_Event):
    """An evaluation that no tool call asked for."""

    type: Literal["evaluated"] = "evaluated"
    id: str
    parent_id: str | None = None
    turn: int | None = None  # the last before it; None once the strategy has ended
    # The given first kernel, a strategy's own, the last that passed before a limit, or for `submit: best`.
    # "tool" is an outside agent's, whose tool results are what it showed its model.
    origin: Literal["start", "strategy", "limit", "best", "tool"] = "strategy"
    kernel_code: str
    evaluation: Evaluation


class Notice(_Event):
    """What the harness told the model after a turn: a warning, or that the reply was of no use."""

    type: Literal["notice"] = "notice"
    turn: int
    text: str


class Trimmed(_Event):
    """The context overflowed. From here on, turns up to `through_turn` are sent without their tool output."""

    type: Literal["trimmed"] = "trimmed"
    before_turn: int  # whose request overflowed; it holds for the turns that follow that one
    through_turn: int
    whole_turns: bool = False  # that was not enough, so those turns are left out altogether


class Launched(_Event):
    """An outside agent's program was started."""

    type: Literal["launched"] = "launched"
    agent: str


class SavedFile(Record):
    base64: str
    executable: bool = False


class Saved(_Event):
    """The files that have changed in an outside agent's workspace. None is one that was removed."""

    type: Literal["saved"] = "saved"
    files: dict[str, SavedFile | None]


class Failed(_Event):
    """Our fault or the provider's. The episode is an `error` until a later event follows."""

    type: Literal["failed"] = "failed"
    # One word to group by: auth, quota, rate_limit, provider, request, refusal, context, harness or journal.
    cause: str
    error: str


class Finished(_Event):
    type: Literal["finished"] = "finished"
    stop_reason: StopReason
    kernel_code: str | None = None
    judged_in: str | None = None  # the id of the event with the verdict
    # A verdict that no other event holds, such as a bad problem's. With neither, it is a `no_submission`.
    evaluation: Evaluation | None = None
    rules_version: int = RULES_VERSION  # in force at the end; a verdict names its own
    version: str = __version__


class Imported(_Event):
    """A submission that was made elsewhere. Without a recorded verdict it is `pending` until regraded."""

    type: Literal["imported"] = "imported"
    origin: str  # the file that it came from
    kernel_code: str | None  # None means `no_submission`
    verdict: Verdict | None = None


class Attempt(Record):
    kernel_code: str
    evaluation: Evaluation


class Regraded(_Event):
    """The stored submission, judged again. It replaces the verdict; the old ones stay in the journal."""

    type: Literal["regraded"] = "regraded"
    # With no verdict for a `no_submission`, which moves to the new device and rules with the rest.
    evaluation: Evaluation
    device: DeviceInfo | None = None
    settings: dict[str, Any]  # the EvalSettings that it was judged with
    kernel_code: str | None = None  # another of a search's kernels, which is the submission from here on
    # Of a search: the kernels that were measured again, and the faster ones that failed their judgement.
    attempts: list[Attempt] | None = None
    for_timing: bool = False  # the sweep asked, since a busy device had left the kernel untimed
    rules_version: int = RULES_VERSION
    version: str = __version__


class Replanned(_Event):
    """A regrade is about to change the variant's EvalSettings. These are the ones that held until here."""

    type: Literal["replanned"] = "replanned"
    settings: dict[str, Any]


class Moved(_Event):
    """The run goes on with another device. The episode, whose result names none, ended with this one."""

    type: Literal["moved"] = "moved"
    device: DeviceInfo


class Damaged(_Event):
    """Stands in for lines that cannot be read."""

    type: Literal["damaged"] = "damaged"
    at: float = 0.0
    what: str


Step = ToolResult | Evaluated
Event = Annotated[
    Started
    | Reply
    | Discarded
    | Step
    | Notice
    | Trimmed
    | Failed
    | Finished
    | Imported
    | Regraded
    | Replanned
    | Moved
    | Damaged
    | Launched
    | Saved,
    Field(discriminator="type"),
]
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def planned_id(episode_id: str) -> str:
    """As it was before any merge."""
    return episode_id.partition(REPLAY_MARK)[0]


def dump_event(event: Event) -> bytes:
    """One line of a journal, without its newline."""
    try:
        return event.model_dump_json().encode()
    except ValueError:  # half a surrogate pair, which text from a model or a compiler can hold
        return json.dumps(event.model_dump(), ensure_ascii=False).encode(errors="replace")


def load_event(line: bytes | str) -> Event:
    """Raises ValueError for a line that is not an event."""
    return _EVENT.validate_json(line)


def validate_event(data: dict[str, Any]) -> Event:
    """The same, for a line that has been parsed."""
    return _EVENT.validate_python(data)
