import asyncio

import pytest

from kernelsweep.agents.events import Failed, Reply, Trimmed
from kernelsweep.agents.loop import run_episode
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.models import create_model
from kernelsweep.agents.outcome import fold
from kernelsweep.agents.protocols import Halted, OpenGate, ProviderError
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.agents.transcript import DROPPED_OUTPUT, DROPPED_TURNS
from kernelsweep.evaluator.records.base import HarnessError
from tests.agents.episodes import AUDIT, BROKEN, GOOD, WRONG, MarkedEvaluator, journaled, play
from tests.agents.provider import call, failure, in_order, playback, say, together

CHECK_WRONG = call("run_correctness", kernel_code=WRONG)
CHECK_GOOD = call("run_correctness", kernel_code=GOOD)
SUBMIT = call("submit_kernel")
OVERFLOW = failure(400, "This model's maximum context length is 10 tokens.", "context_length_exceeded")

WITH_TOOLS = [
    {
        **together(call("get_gpu_specs"), call("compile_kernel", kernel_code=BROKEN)),
        "reasoning_content": "Hm.",
    },
    say(""),
    together(call("nothing"), CHECK_GOOD, CHECK_WRONG),
    call("compile_kernel", raw="{"),
    SUBMIT,
]
WITH_BLOCKS = [say(f"```python\n{source}```") for source in ("", WRONG, GOOD)]


def timeless(events):
    return [event.model_dump(exclude={"at", "elapsed_s", "llm_s", "wait_s"}) for event in events]


@pytest.mark.parametrize(
    ("replies", "options"),
    [
        (WITH_TOOLS, {"max_turns": 5}),
        (WITH_TOOLS, {"max_turns": 4}),
        (WITH_BLOCKS, {"model": {"tool_calling": False}}),
    ],
)
def test_every_prefix_of_a_journal_resumes_to_the_same_end(replies, options):
    whole = play(playback(replies), **options)
    assert whole.outcome.finished
    for length in range(len(whole.events) + 1):
        past = whole.events[:length]
        resumed = play(playback(replies), past=past, **options)
        assert timeless(resumed.events) == timeless(whole.events)
        bought = sum(isinstance(event, Reply) for event in past)
        assert [r.body for r in resumed.requests] == [r.body for r in whole.requests[bought:]]


def test_a_providers_failure_is_an_error_that_goes_on_from_the_journal():
    first = play(in_order([CHECK_GOOD, failure(500), failure(503)]), model={"max_retries": 1})
    assert (first.outcome.status, first.outcome.error_cause, first.outcome.turns) == ("error", "provider", 1)
    second = play(in_order([SUBMIT]), past=first.events)
    assert (second.outcome.status, second.outcome.error, second.outcome.turns) == ("correct", None, 2)
    assert second.requests[0].body == first.requests[-1].body


def test_our_own_failure_repeats_only_the_call():
    class Faulty(MarkedEvaluator):
        async def call(self, *arguments):
            raise HarnessError("The judge died.")

    first = play(playback([call("submit_kernel", kernel_code=GOOD)]), evaluator=Faulty())
    assert (first.outcome.status, first.outcome.error) == ("error", "The judge died.")
    second = play(playback([say("unused")]), past=first.events)
    assert (second.outcome.status, second.outcome.tool_calls, second.requests) == ("correct", 1, [])


def test_the_time_between_a_stop_and_a_resume_is_not_wall_time():
    whole = play(playback([CHECK_GOOD, SUBMIT]))
    past = [event.model_copy(update={"at": 0.0, "elapsed_s": 5000.0}) for event in whole.events[:2]]
    assert 5000 < play(playback([CHECK_GOOD, SUBMIT]), past=past).outcome.wall_s < 6000


def test_a_halted_episode_stays_resumable():
    class Closed(OpenGate):
        async def enter(self, tokens=0):
            raise Halted

    past = play(playback([CHECK_GOOD, SUBMIT])).events[:2]
    assert fold(past).status == "in_progress"
    with pytest.raises(Halted):
        play(playback([SUBMIT]), past=past, gate=Closed())


def test_a_stop_does_not_lose_the_reply_that_is_being_written():
    written = []

    async def stop_while_writing():
        async def record(event):
            if isinstance(event, Reply):
                episode.cancel()
            await asyncio.sleep(0)
            written.append(event.type)

        model = create_model(ModelSettings(id="scripted/careful"))
        arguments = {"evaluator": MarkedEvaluator(), "audit": AUDIT, "settings": AgentSettings()}
        episode = asyncio.create_task(
            run_episode(past=[], record=record, model=model, gate=OpenGate(), **arguments)
        )
        await asyncio.wait([episode])
        assert episode.cancelled()

    asyncio.run(stop_while_writing())
    assert written == ["started", "reply"]


def test_an_overflow_drops_old_tool_output_and_records_that():
    played = play(in_order([CHECK_WRONG, CHECK_WRONG, OVERFLOW, CHECK_GOOD, SUBMIT]))
    outputs = [m["content"] for m in played.requests[-1].messages if m["role"] == "tool"]
    assert [output == DROPPED_OUTPUT for output in outputs] == [True, False, False]
    assert (played.outcome.status, played.outcome.context_trimmed, played.outcome.turns) == (
        "correct",
        True,
        4,
    )
    resumed = play(in_order([SUBMIT]), past=played.events[:-3])
    assert resumed.requests[0].body == played.requests[-1].body


def test_an_overflow_that_persists_drops_turns_and_then_ends_the_episode():
    played = play(in_order([CHECK_WRONG, CHECK_GOOD, CHECK_WRONG, *[OVERFLOW] * 4]))
    assert [(t.through_turn, t.whole_turns) for t in played.of(Trimmed)] == [
        (2, False),
        (2, True),
        (3, False),
    ]
    assert [m["role"] for m in played.requests[-1].messages] == ["system", "user", "assistant", "tool"]
    assert DROPPED_TURNS in played.requests[-1].messages[1]["content"]
    assert (played.outcome.status, played.outcome.stop_reason) == ("correct", "context")


def test_a_prompt_that_never_fits_is_not_the_models_failure():
    played = play(in_order([OVERFLOW]))
    assert (played.outcome.status, played.of(Failed)[0].cause) == ("error", "context")


class BindsThinking:
    """As Claude does: a thinking block is signed with all before it, and a call needs its block."""

    settings = ModelSettings(id="anthropic/test")
    tool_calling = True

    def __init__(self, replies):
        self.replies, self.sent = iter(replies), []

    async def complete(self, messages, tools):
        self.sent.append(messages)
        for at, message in enumerate(messages):
            signatures = [block["signature"] for block in message.get("thinking_blocks", ())]
            if (signatures or message.get("tool_calls")) and signatures != [str(hash(str(messages[:at])))]:
                raise ProviderError("request", f"messages.{at}: invalid signature in thinking block")
        if (reply := next(self.replies)) is OVERFLOW:
            raise ProviderError("context", "prompt is too long")
        block = {"type": "thinking", "thinking": "Hm.", "signature": str(hash(str(messages)))}
        return Reply(message={**reply, "thinking_blocks": [block]})


@pytest.mark.parametrize("overflows", [1, 2, 3])
def test_trimming_sends_no_thinking_block_whose_past_has_changed(overflows):
    replies = [CHECK_WRONG, CHECK_WRONG, *[OVERFLOW] * overflows, CHECK_WRONG, CHECK_GOOD, OVERFLOW, SUBMIT]
    model = BindsThinking(replies)
    outcome, _ = asyncio.run(journaled(model, MarkedEvaluator()))
    assert (outcome.status, outcome.error, outcome.context_trimmed) == ("correct", None, True)
    before_second_trim = model.sent[-2]
    assert sum("thinking_blocks" in message for message in before_second_trim) == 2
    assert "correct" in model.sent[-1][-2]["content"] and "Passed" in model.sent[-1][-1]["content"]
