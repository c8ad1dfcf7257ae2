import json
import random

import pytest

from kernelsweep.agents.events import Failed, dump_event
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.outcome import bad_problem
from kernelsweep.analysis.reviews import Review, store_review
from kernelsweep.problems.record import Problem
from kernelsweep.sweep.config.schema import Config, Variant
from kernelsweep.sweep.plan import EpisodeMaker, Plan
from kernelsweep.sweep.store.directory import RunDirectory, create_run
from tests.agents.episodes import GOOD, WRONG, play
from tests.agents.provider import call, failure, in_order, playback, say
from tests.exchange.runs import DOUBLE, checkout, column, command, kernel, result

MODEL = "../openai/test"


@pytest.fixture(scope="module")
def journals():
    check = {**call("run_correctness", kernel_code=WRONG), "reasoning_content": "Hm."}
    overflow = failure(400, "prompt is too long")
    correct = play(in_order([check, check, overflow, call("submit_kernel", kernel_code=GOOD)])).events
    wrong = play(playback([call("submit_kernel", kernel_code=WRONG)])).events
    silent = play(playback([say("No.")]), max_turns=1).events
    return [correct, wrong, silent, correct[:3], [Failed(cause="auth", error="No.")], [bad_problem("Zero.")]]


@pytest.fixture
def run(tmp_path, journals):
    config = Config(
        models={MODEL: ModelSettings(id="openai/test")}, variants={"plain": Variant(backend="cpp")}
    )
    problem = Problem(name="déjà/double", source=DOUBLE)
    episodes = [EpisodeMaker(config).make(MODEL, problem, "plain", sample) for sample in range(len(journals))]
    with create_run(tmp_path / "run", Plan(config, episodes)) as created:
        for episode, events in zip(episodes, journals, strict=True):
            for event in events:
                created.journals.append(episode.episode_id, event)
    return tmp_path / "run"


def chats(run, file):
    assert command("export", run, "-o", file) == 0
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_chats_hold_the_whole_conversation_of_scored_episodes(run, tmp_path, capsys):
    lines = chats(run, tmp_path / "new" / "chats.jsonl")
    assert [(c["status"], c["speedup"]) for c in lines] == [
        ("correct", 7.25),
        ("incorrect", None),
        ("no_submission", None),
    ]
    assert "imported: 3" in capsys.readouterr().out
    messages = lines[0]["messages"]
    assert [message["role"] for message in messages] == ["system", "user", *["assistant", "tool"] * 3]
    assert (messages[2]["reasoning_content"], lines[0]["context_trimmed"]) == ("Hm.", True)
    assert "the reason for" in messages[3]["content"]
    assert json.loads(messages[-2]["tool_calls"][0]["function"]["arguments"]) == {"kernel_code": GOOD}
    assert lines[0]["tools"][-1]["function"]["name"] == "submit_kernel"


def test_a_persons_rejection_is_followed(run, tmp_path):
    episode_id = RunDirectory(run).plan.episodes[0].episode_id
    store_review(
        run, Review(episode_id=episode_id, decision="reject", reason="No.", status="correct", flags=[])
    )
    first = chats(run, tmp_path / "chats.jsonl")[0]
    assert (first["status"], first["speedup"], first["review"]) == ("rejected", None, "reject")


def test_kernelbenchs_layout_can_be_imported_again(run, tmp_path):
    assert command("export", run, "-o", tmp_path / "out") == 0
    (folder,) = (tmp_path / "out").iterdir()
    assert folder.name == "openai-test_plain_level0"
    assert (folder / "level_0_problem_1_sample_0_kernel.py").read_text() == GOOD
    results = json.loads((folder / "eval_results.json").read_text())["1"]
    assert [(r["sample_id"], r["compiled"], r["correctness"]) for r in results] == [
        (0, True, True),
        (1, True, False),
        (2, False, False),
    ]
    assert command("import", folder, "--backend", "cpp", "-o", tmp_path / "back") == 0
    assert column(tmp_path / "back", "status") == ["correct", "incorrect", "no_submission"]
    assert column(tmp_path / "back", "reference_code") == [DOUBLE] * 3


def test_times_and_numbers_survive_a_round_trip(tmp_path):
    results = {"2": [result(3, correct=True, runtime=1.5)]}
    folder = checkout(tmp_path, {(2, 3): kernel("x")}, results, level=3)
    command("import", folder, "-o", tmp_path / "run")
    command("export", tmp_path / "run", "-o", tmp_path / "out")
    (written,) = json.loads((tmp_path / "out/my-run_imported_level3/eval_results.json").read_text())["2"]
    assert (written["sample_id"], written["runtime"], written["runtime_stats"]["std"]) == (3, 1.5, 0.25)


def test_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "chats.jsonl").write_text("mine")
    assert command("export", run, "-o", tmp_path / "chats.jsonl") == 2
    assert command("export", run, "-o", run) == 2
    assert (tmp_path / "chats.jsonl").read_text() == "mine"


def assert_valid(chat):
    """As OpenAI's format has it: each call is answered at once, by its id."""
    waiting = []
    for message in chat["messages"]:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
        else:
            assert not waiting
            waiting = [each["id"] for each in message.get("tool_calls", ())]
        assert isinstance(message["content"], str) or waiting
        for each in message.get("tool_calls", ()):
            assert isinstance(each["id"], str)
            assert isinstance(json.loads(each["function"]["arguments"]), dict)
    assert not waiting


def test_a_damaged_journal_is_named_and_whatever_is_written_is_valid(run, tmp_path, capsys):
    directory = RunDirectory(run)
    episode_id = directory.plan.episodes[0].episode_id
    journal = directory.journals.path(episode_id)
    lines, rng = journal.read_bytes().splitlines(True), random.Random(0)
    named = 0
    for number, line in enumerate(lines):
        for kind, put in enumerate([b"", line * 2, line[: rng.randrange(1, len(line) - 1)] + b"\n"]):
            journal.write_bytes(b"".join([*lines[:number], put, *lines[number + 1 :]]))
            written = chats(run, tmp_path / f"{number}-{kind}.jsonl")
            for chat in written:
                assert_valid(chat)
            if episode_id in capsys.readouterr().err:
                named += 1
                assert len(written) == 2
            elif len(written) == 3:
                assert len(written[0]["messages"]) == 8
    assert named > len(lines)


def test_a_search_gives_one_chat_for_each_branch_and_only_the_winner_has_its_verdict(run, tmp_path):
    replies = [say(f"```python\n{code}```") for code in (WRONG, GOOD, WRONG + "\n#")]
    played = play(in_order(replies), model={"tool_calling": False}, strategy="best_of_n", max_turns=3)
    directory = RunDirectory(run)
    episode_id = directory.plan.episodes[0].episode_id
    directory.journals.path(episode_id).write_bytes(b"".join(dump_event(e) + b"\n" for e in played.events))
    branches = [chat for chat in chats(run, tmp_path / "chats.jsonl") if chat["episode_id"] == episode_id]
    assert [chat["branch"] for chat in branches] == [0, 1, 2]
    for chat in branches:
        assert_valid(chat)
        won = GOOD in chat["messages"][2]["content"]
        assert (chat["status"], chat["speedup"]) == (("correct", 7.25) if won else ("not_submitted", None))
