"""Whole episodes, each through one provider's own route and in the shape of its own answers."""

import hashlib
import json

import pytest

from kernelsweep.agents.protocols import OpenGate
from tests.agents.episodes import GOOD, WRONG, play
from tests.agents.provider import Raw, call, completion, in_order
from tests.agents.wire_formats import claude_says, gemini_says, streamed, tool_use

GEMINI, GROQ, OPENROUTER, XAI = "gemini/gemini-3.5-flash", "groq/test", "openrouter/a/b", "xai/grok-4.5"
CHECK, SUBMIT = call("run_correctness", kernel_code=WRONG), call("submit_kernel", kernel_code=GOOD)
GEMINI_SUBMITS = gemini_says({"functionCall": {"name": "submit_kernel", "args": {"kernel_code": GOOD}}})
PRICED = {"input_price": 1, "output_price": 1}


class PausedGate(OpenGate):
    paused = False

    def pause(self, reason):
        self.paused = True


def openrouters_malformed_call():
    answer = completion(SUBMIT, "error")
    answer.body["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    return answer


@pytest.mark.parametrize(
    ("model", "mistake", "submission"),
    [
        (GEMINI, streamed(gemini_says(finishReason="MALFORMED_FUNCTION_CALL")), streamed(GEMINI_SUBMITS)),
        (OPENROUTER, streamed(openrouters_malformed_call()), SUBMIT),
        (
            GROQ,
            Raw({"error": {"message": "Failed.", "code": "tool_use_failed", "failed_generation": "f("}}, 400),
            SUBMIT,
        ),
    ],
    ids=["gemini", "openrouter", "groq"],
)
def test_a_call_that_the_provider_cannot_parse_is_a_billed_turn_and_the_model_is_told(
    model, mistake, submission
):
    clean = play(in_order([submission]), model={"id": model, **PRICED}).outcome
    played = play(in_order([mistake, submission]), model={"id": model, **PRICED})
    assert (played.outcome.status, played.outcome.turns) == ("correct", 2)
    assert played.outcome.cost_usd > clean.cost_usd
    assert "could not be parsed" in str(played.requests[1].messages[-1])


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (
            "openai/sglang",
            {
                "object": "error",
                "message": "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
                "type": "BadRequestError",
                "code": 400,
            },
        ),
        (
            XAI,
            {
                "code": "Client specified an invalid argument",
                "error": "This model's maximum prompt length is 8192 but the request contains 9000 tokens.",
            },
        ),
    ],
    ids=["sglang", "xai"],
)
def test_an_overflow_trims(model, body):
    outcome = play(in_order([CHECK, CHECK, Raw(body, 400), SUBMIT]), model={"id": model}).outcome
    assert (outcome.status, outcome.context_trimmed) == ("correct", True)


@pytest.mark.parametrize(
    ("model", "status", "error", "cause", "pauses"),
    [
        (
            GEMINI,
            429,
            {"message": "Your prepayment credits are depleted.", "status": "RESOURCE_EXHAUSTED"},
            "quota",
            True,
        ),
        (OPENROUTER, 402, {"message": "This request requires more credits."}, "quota", True),
        (OPENROUTER, 403, {"message": "Key limit exceeded (total limit)."}, "quota", True),
        (
            OPENROUTER,
            403,
            {"message": "a/b requires moderation. Your input was flagged.", "metadata": {"reasons": ["x"]}},
            "refusal",
            False,
        ),
    ],
    ids=["gemini's credits", "openrouter's credits", "openrouter's key limit", "openrouter's moderation"],
)
def test_no_credit_pauses_the_model_and_moderation_does_not(model, status, error, cause, pauses):
    gate, answer = PausedGate(), Raw({"error": {"code": status, **error}}, status)
    played = play(lambda request: answer, model={"id": model}, gate=gate)
    assert (played.outcome.error_cause, gate.paused, len(played.requests)) == (cause, pauses, 1)


def signature(messages):
    return hashlib.sha256(json.dumps(messages).encode()).hexdigest()


def claude_that_binds_its_thinking(steps):
    """A thinking block is signed with all before it, and a call is refused without its block."""
    remaining = iter(steps)

    def refusal(message):
        return Raw({"type": "error", "error": {"type": "invalid_request_error", "message": message}}, 400)

    def script(request):
        for at, message in enumerate(request.messages):
            blocks = message["content"]
            signed = [block["signature"] for block in blocks if block["type"] == "thinking"]
            calls = any(block["type"] == "tool_use" for block in blocks)
            if (signed or calls) and signed != [signature(request.messages[:at])]:
                return refusal(f"messages.{at}.content.0: Invalid `signature` in `thinking` block")
        if (step := next(remaining)) is None:
            return refusal("prompt is too long: 9000 tokens > 8192 maximum")
        thinking = {"type": "thinking", "thinking": "Hm.", "signature": signature(request.messages)}
        return streamed(claude_says(thinking, step))

    return script


@pytest.mark.parametrize("overflows", [1, 2, 3])
def test_claude_accepts_a_trimmed_conversation(overflows):
    first, second, third = (tool_use(n, "run_correctness", kernel_code=WRONG) for n in range(3))
    steps = [first, second, *[None] * overflows, third, tool_use(3, "submit_kernel", kernel_code=GOOD)]
    model = {"id": "anthropic/claude-sonnet-5", "reasoning_effort": "high", "prompt_caching": False}
    played = play(claude_that_binds_its_thinking(steps), model=model)
    assert (played.outcome.error, played.outcome.status) == (None, "correct")
    assert played.outcome.context_trimmed and "thinking" in played.requests[-1].body
