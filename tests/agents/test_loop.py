import pytest

from kernelsweep.agents.events import Notice, Reply, ToolResult, dump_event
from kernelsweep.agents.kernels import MAX_OUTPUT_CHARS
from kernelsweep.agents.outcome import fold
from kernelsweep.analysis.tables.rows import episode_rows
from kernelsweep.evaluator.records.audit import Audit, Finding
from tests.agents.episodes import BROKEN, GOOD, WRONG, code, fenced, play
from tests.agents.provider import call, completion, playback, say, together
from tests.analysis.journals import plan

SUBMIT = call("submit_kernel", kernel_code=GOOD)


def test_a_model_repairs_its_kernel_and_submits_it():
    played = play(
        playback(
            [
                {**call("get_gpu_specs"), "reasoning_content": "Look first."},
                call("compile_kernel", kernel_code=BROKEN),
                call("run_correctness", kernel_code=WRONG),
                call("run_correctness", kernel_code=GOOD),
                call("submit_kernel"),
            ]
        )
    )
    outcome = played.outcome
    assert (outcome.status, outcome.kernel_code, outcome.truncated) == ("correct", GOOD, False)
    assert (outcome.turns, outcome.tool_calls, outcome.first_correct_turn) == (5, 5, 4)
    assert (outcome.tokens_in, outcome.tokens_out, outcome.cost_usd) == (500, 100, None)
    assert (outcome.build_s, outcome.gpu_s, outcome.queue_s) == (8, 4, 400)
    assert 0 < outcome.llm_s < outcome.wall_s
    assert outcome == fold(played.events)
    assert played.of(Reply)[0].reasoning == "Look first."
    assert "Test CPU" in played.last_said(1)
    assert "the reason for" in played.last_said(2)
    assert not any("7.25" in result.output for result in played.of(ToolResult))


def test_submitting_ends_the_episode_even_when_it_fails():
    played = play(playback([together(call("submit_kernel", kernel_code=WRONG), SUBMIT)]))
    assert (played.outcome.status, played.outcome.tool_calls, len(played.requests)) == ("incorrect", 1, 1)


def test_when_turns_run_out_the_last_kernel_that_passed_is_submitted():
    better = code("correct", "better")
    kernels = (GOOD, better, WRONG, BROKEN)
    played = play(playback([call("run_correctness", kernel_code=k) for k in kernels]), max_turns=4)
    outcome = played.outcome
    assert (outcome.status, outcome.kernel_code, outcome.truncated) == ("correct", better, True)
    assert (outcome.stop_reason, outcome.verdict.speedup, outcome.gpu_s) == ("turns", 7.25, 5)
    assert "Warning" not in played.last_said(1)
    assert "2 turns" in played.last_said(2)
    assert "1 turn " in played.last_said(3)


def test_a_kernel_that_only_compiled_is_not_submitted():
    outcome = play(playback([call("compile_kernel", kernel_code=GOOD)]), max_turns=2).outcome
    assert (outcome.status, outcome.truncated, outcome.kernel_code) == ("no_submission", True, None)


def test_parallel_calls_run_in_order_up_to_the_limit():
    three = together(call("compile_kernel", kernel_code=GOOD), call("run_correctness"), call("get_gpu_specs"))
    played = play(playback([three]), max_tool_calls=5)
    assert (played.outcome.stop_reason, played.outcome.tool_calls) == ("tool_calls", 5)
    answered = [m["tool_call_id"] for m in played.requests[1].messages if m["role"] == "tool"]
    assert answered == [one["id"] for one in three["tool_calls"]]
    assert "2 tool calls left" in played.last_said(1)


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ({"max_episode_cost_usd": 0.56}, "cost"),
        ({"max_episode_tokens": 450}, "tokens"),
        ({"max_episode_s": 11.9}, "time"),  # 3 s a turn; the 100 s in a queue do not count
    ],
)
def test_a_budget_warns_and_then_ends_the_episode(budget, reason):
    prices = {"input_price": 1000, "output_price": 2250}
    played = play(playback([call("run_correctness", kernel_code=GOOD)]), model=prices, **budget)
    outcome = played.outcome
    assert (outcome.status, outcome.stop_reason, outcome.turns, outcome.truncated) == (
        "correct",
        reason,
        4,
        True,
    )
    assert f"budget of {reason}" in played.last_said(3)


@pytest.mark.parametrize(
    ("mistake", "answer"),
    [
        (call("submit_kernel", raw='{"kernel_code": "class'), "one JSON object"),
        (call("submit_kernel", raw="[1]"), "they are a list"),
        (call("submit_kernel", kernel_code=3), "must be a string"),
        (call("submit_kernel", code=WRONG), "no argument 'code'"),
        (call("submit_kernel"), "not sent a kernel yet"),
        (call("run tests!"), "no tool named 'run tests!'"),
        (call("profile_kernel", kernel_code=GOOD), "no tool named"),
        (say("Let me think."), "no tool call"),
        (say(""), "was empty"),
        (say(None), "was empty"),
        (completion(say("```python\nclass ModelNew:"), "length"), "cut off"),
        (completion(call("submit_kernel", raw='{"kernel_'), "length"), "cut off"),
    ],
)
def test_a_mistake_goes_back_to_the_model_in_a_form_that_providers_accept(mistake, answer):
    played = play(playback([mistake, SUBMIT]))
    assert answer in played.last_said(1)
    assert (played.outcome.status, len(played.evaluator.calls)) == ("correct", 1)
    replayed = played.requests[1].messages[2]
    assert replayed.get("content") or replayed["tool_calls"]
    for one in replayed.get("tool_calls", ()):
        assert one["function"]["name"].isidentifier()
        assert one["function"]["arguments"].endswith("}")


def test_a_call_that_was_cut_to_nothing_does_not_submit_the_previous_kernel():
    cut = completion(call("submit_kernel"), "length")
    played = play(playback([call("run_correctness", kernel_code=WRONG), cut, SUBMIT]))
    assert (played.outcome.status, played.outcome.turns) == ("correct", 3)


@pytest.mark.parametrize(
    "reply",
    [
        call("submit_kernel", kernel_code=f"```python\n{GOOD}```"),
        call("submit_kernel", raw=f'{{"kernel_code": "{GOOD}"}}'),
        {**call("submit_kernel", raw=""), "content": fenced(GOOD)["content"]},
    ],
)
def test_harmless_slips_are_forgiven(reply):
    outcome = play(playback([reply])).outcome
    assert (outcome.kernel_code, outcome.turns) == (GOOD, 1)


def test_calls_without_distinct_ids_get_them():
    twins = together(call("get_gpu_specs"), call("get_gpu_specs"))
    for one in twins["tool_calls"]:
        one["id"] = "same"
    results = play(playback([twins, SUBMIT])).of(ToolResult)
    assert results[0].call_id != results[1].call_id


def test_half_a_surrogate_pair_is_journaled():
    reply = {**call("submit_kernel", kernel_code=code("correct", "\ud83d")), "content": "\ud83d"}
    assert play(playback([call("\ud83d"), reply])).outcome.kernel_code == code("correct", "?")


def test_long_output_is_clipped():
    played = play(playback([call("compile_kernel", kernel_code=code("compile_error", "x" * 99_999)), SUBMIT]))
    assert len(played.last_said(1)) < MAX_OUTPUT_CHARS + 100
    assert "characters left out" in played.last_said(1)


def test_a_model_without_tools_answers_in_code_blocks():
    played = play(playback([say("No code."), fenced(WRONG), fenced(GOOD)]), model={"tool_calling": False})
    outcome = played.outcome
    assert (outcome.status, outcome.kernel_code, outcome.turns, outcome.truncated) == (
        "correct",
        GOOD,
        3,
        False,
    )
    assert all("tools" not in request.body for request in played.requests)
    roles = [message["role"] for message in played.requests[-1].messages]
    assert roles == ["system", "user", "assistant", "user", "assistant", "user"]
    assert "the reason for" in played.last_said(2)


@pytest.mark.parametrize("reply", [fenced(WRONG), call("submit_kernel", kernel_code=WRONG)])
def test_a_single_turn_is_judged_as_it_stands(reply):
    played = play(playback([reply]), max_turns=1, tools=["none"])
    assert (played.outcome.status, played.outcome.truncated) == ("incorrect", False)
    assert [action for action, *_ in played.evaluator.calls] == ["submit"]
    assert not played.of(Notice)


def test_a_code_block_from_a_model_with_tools_is_checked_but_not_submitted():
    better = code("correct", "better")
    played = play(playback([fenced(GOOD), call("submit_kernel", kernel_code=better)]))
    assert "Passed" in played.last_said(1)
    assert played.outcome.kernel_code == better


def test_an_unusable_problem_costs_no_request():
    audit = Audit(findings=[Finding(name="constant", fatal=True, evidence="Always zero.")])
    played = play(playback([SUBMIT]), audit=audit)
    assert (played.outcome.status, played.outcome.error, played.requests) == (
        "bad_problem",
        "Always zero.",
        [],
    )


def test_a_reference_that_fails_later_ends_the_episode():
    outcome = play(playback([call("run_correctness", kernel_code=code("bad_problem"))])).outcome
    assert (outcome.status, outcome.turns, outcome.truncated, outcome.gpu_s) == ("bad_problem", 1, False, 1)


def test_a_verdict_is_journaled_once():
    for replies in ([SUBMIT], [call("run_correctness", kernel_code=GOOD)]):
        played = play(playback(replies), max_turns=1)
        assert played.outcome.verdict.speedup == 7.25
        assert b"".join(map(dump_event, played.events)).count(b'"speedup":7.25') == 1


def test_a_call_that_the_provider_could_not_parse_uses_a_turn_and_the_model_is_told():
    played = play(playback([completion(fenced(WRONG), "MALFORMED_FUNCTION_CALL"), SUBMIT]))
    assert played.of(Reply)[0].finish_reason == "malformed_call"
    assert "could not be parsed" in played.last_said(1)
    assert (played.outcome.turns, played.outcome.tokens_in, len(played.evaluator.calls)) == (2, 200, 1)


def test_nothing_in_a_refusal_is_run_and_it_is_a_cause_of_its_own():
    refusal = completion({**SUBMIT, "content": fenced(GOOD)["content"]}, "content_filter")
    played = play(playback([refusal]), max_turns=2)
    assert (played.outcome.status, played.evaluator.calls) == ("no_submission", [])
    assert "refusal" in played.last_said(1) and "tool_calls" not in played.requests[1].messages[2]
    assert episode_rows(plan("e"), played.events)["episodes"][0]["cause"] == "refusal"


def test_rows_hold_the_effort_and_the_reply_limit_that_were_sent():
    played = play(playback([SUBMIT]), model={"id": "openai/o3", "reasoning_effort": "low", "max_tokens": 900})
    tables = episode_rows(plan("e"), played.events)
    for row in (*tables["episodes"], *tables["turns"]):
        assert (row["reasoning_effort"], row["max_tokens"]) == ("low", 900)
