"""An episode's journal, format version 1: one JSON object a line, told apart by `type`.

Fields may be added, with defaults; none is ever renamed or removed. `outcome.fold` reads the result off a
list of events, and `transcript.messages` the conversation.

    a played episode    Started (Reply ToolResult* Notice? | Trimmed | Failed)* Finished Regraded*
    an imported one     Imported Regraded*
"""

import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from kernelsweep import __version__
from kernelsweep.evaluator.records.base import Record
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.verdict import Verdict

FORMAT_VERSION = 1

Message = dict[str, Any]  # in the OpenAI chat format, with whatever else the provider put in it

# Why an episode ended. The six in the middle are limits, and make it `truncated`.
StopReason = Literal["submitted", "turns", "tool_calls", "cost", "tokens", "time", "context", "bad_problem"]


class _Event(Record):
    at: float = Field(default_factory=time.time)  # seconds since the epoch
    # How long the episode had run by then. The time between a stop and a resume is left out.
    elapsed_s: float = 0.0


class Started(_Event):
    """The prompt exactly as it was sent, so that a resumed episode never renders it again."""

    type: Literal["started"] = "started"
    messages: list[Message]
    tools: list[dict[str, Any]] = Field(default_factory=list)  # schemas; none if it answers with code blocks
    version: str = __version__  # of kernelsweep


class Call(Record):
    id: str | None  # None when the harness made the call, for a code block in a reply
    name: str
    arguments: str = "{}"  # as the model wrote them, which may not be JSON


class Reply(_Event):
    """One turn's answer from the model. Turns count from 1."""

    type: Literal["reply"] = "reply"
    turn: int = 0
    message: Message
    # The provider's word, except "refusal" (a refusal or a content filter) and "malformed_call".
    finish_reason: str | None = None
    tokens_in: int | None = None  # cached ones included
    tokens_out: int | None = None  # reasoning included
    tokens_cached: int | None = None
    tokens_reasoning: int | None = None
    cost_usd: float | None = None
    llm_s: float = 0.0  # the request that succeeded
    wait_s: float = 0.0  # rate limits, failed requests and backoff before it
    retries: int = 0
    # As they reached the provider. None where the request left them to the provider's default.
    reasoning_effort: str | None = None
    max_tokens: int | None = None

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def reasoning(self) -> str:
        return self.message.get("reasoning_content") or ""

    @property
    def calls(self) -> list[Call]:
        return [
            Call(id=call["id"], name=call["function"]["name"], arguments=call["function"]["arguments"])
            for call in self.message.get("tool_calls") or ()
        ]


class ToolResult(_Event):
    """The answer to one call. A reply's calls are answered in their order."""

    type: Literal["tool_result"] = "tool_result"
    turn: int
    call_id: str | None = None
    name: str
    ok: bool
    output: str  # what the model was shown
    kernel_code: str | None = None  # what the tool worked on, also where the call left it out
    evaluation: Evaluation | None = None  # None when the evaluator was not needed


class Notice(_Event):
    """What the harness told the model after a turn: a warning, or that the reply was of no use."""

    type: Literal["notice"] = "notice"
    turn: int
    text: str


class Trimmed(_Event):
    """The context overflowed. From here on, turns up to `through_turn` are sent without their tool output."""

    type: Literal["trimmed"] = "trimmed"
    through_turn: int
    whole_turns: bool = False  # that was not enough, so those turns are left out altogether


class Failed(_Event):
    """Our fault or the provider's. The episode is an `error` until a later event follows."""

    type: Literal["failed"] = "failed"
    cause: str  # one word to group by: auth, quota, rate_limit, provider, request, context, harness
    error: str


class Finished(_Event):
    type: Literal["finished"] = "finished"
    stop_reason: StopReason
    kernel_code: str | None = None
    # With its verdict; None means `no_submission`. After "submitted" it repeats the last ToolResult's.
    evaluation: Evaluation | None = None
    version: str = __version__


class Imported(_Event):
    """A submission that was made elsewhere. Without a recorded verdict it is `pending` until regraded."""

    type: Literal["imported"] = "imported"
    origin: str  # the file that it came from
    kernel_code: str | None  # None means `no_submission`
    verdict: Verdict | None = None


class Regraded(_Event):
    """The stored submission, judged again. It replaces the verdict; the old ones stay in the journal."""

    type: Literal["regraded"] = "regraded"
    evaluation: (
        Evaluation  # with no verdict for a `no_submission`, which moves to the new device with the rest
    )
    device: DeviceInfo | None = None
    settings: dict[str, Any]  # the EvalSettings that it was judged with
    version: str = __version__


Event = Annotated[
    Started | Reply | ToolResult | Notice | Trimmed | Failed | Finished | Imported | Regraded,
    Field(discriminator="type"),
]
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def dump_event(event: Event) -> bytes:
    """One line of a journal, without its newline."""
    try:
        return event.model_dump_json().encode()
    except ValueError:  # half a surrogate pair, which text from a model or a compiler can hold
        return json.dumps(event.model_dump(), ensure_ascii=False).encode(errors="replace")


def load_event(line: bytes | str) -> Event:
    """Raises ValueError for a line that is not an event."""
    return _EVENT.validate_json(line)
