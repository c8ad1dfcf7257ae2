import json
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from kernelsweep.agents.events import Failed, Finished, Imported, Regraded, ToolResult, dump_event, load_event
from kernelsweep.agents.outcome import bad_problem
from kernelsweep.evaluator.records.audit import Audit, Finding
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.verdict import Verdict, WorkloadResult
from kernelsweep.problems.workloads import Workload
from tests.analysis.journals import TOO_FAST, Journals, correct, plan, played, reply, result


@pytest.fixture
def rows(tmp_path):
    def write(events, **planned):
        Journals((plan("e", **planned), events)).write(tmp_path)
        names = ("episodes", "turns", "evaluations")
        (episode,), *details = (pq.read_table(tmp_path / f"{name}.parquet").to_pylist() for name in names)
        return episode, *details

    return write


def pick(row, names):
    return tuple(row[name] for name in names.split())


def test_a_played_episode_adds_up_in_all_three_tables(rows):
    audit = Audit(findings=[Finding(name="identity", fatal=False, evidence="returns its input")])
    episode, turns, evaluations = rows(played(correct(40.0, TOO_FAST, device="Card B")), audit=audit)
    assert pick(episode, "status speedup flagged flags device") == (
        "correct",
        40,
        True,
        [TOO_FAST.name],
        "Card B",
    )
    assert pick(episode, "turns tool_calls tokens_in tokens_out cost_usd") == (2, 2, 300, 20, 0.5)
    assert pick(episode, "wall_s llm_s build_s gpu_s queue_s first_correct_turn") == (20, 4, 10, 2, 1, 2)
    assert episode["problem_notes"] == [{"name": "identity", "evidence": "returns its input"}]
    assert [pick(turn, "turn tokens_in wall_s notices") for turn in turns] == [
        (1, 100, 10, ["One turn is left."]),
        (2, 200, 10, []),
    ]
    assert [message["role"] for message in turns[0]["prompt"]] == ["system", "user"]
    assert pick(turns[0]["calls"][0], "name ok") == ("compile_kernel", False)
    assert [pick(row, "action status final") for row in evaluations] == [
        ("compile", "compile_error", False),
        ("submit", "correct", True),
    ]


def test_what_was_not_measured_is_null_and_the_card_is_still_recorded(rows):
    episode, turns, evaluations = rows([])
    assert pick(episode, "status speedup cost_usd started_at") == ("pending", None, None, None)
    assert pick(episode, "device driver torch_version") == ("Card A", "1.2", "2.11")
    assert turns == evaluations == []


@pytest.mark.parametrize(
    ("events", "status", "cause"),
    [
        ([Failed(cause="quota", error="no credit")], "error", "quota"),
        ([bad_problem("needs 8 ranks\nmore")], "bad_problem", "needs 8 ranks"),
        ([reply(1), Finished(stop_reason="tool_calls")], "no_submission", "out of tool calls"),
        (played(Verdict(status="crashed", cause="segmentation fault")), "crashed", "segmentation fault"),
    ],
)
def test_each_failure_has_a_cause(rows, events, status, cause):
    assert pick(rows(events)[0], "status cause") == (status, cause)


def test_parallel_calls_pair_with_their_results_and_a_code_block_is_a_call(rows):
    block = ToolResult(id="2.1", turn=2, name="submit_kernel", ok=True, output="thanks", kernel_code="k")
    asked = reply(1, ("compile_kernel", {}), ("run_correctness", {}))
    _, turns, _ = rows([asked, result(1, "compile", "k", None), reply(2), block])
    assert [[pick(call, "name output") for call in turn["calls"]] for turn in turns] == [
        [("compile_kernel", "done"), ("run_correctness", None)],
        [("submit_kernel", "thanks")],
    ]


def test_a_regrade_replaces_the_verdict_and_keeps_the_old_one(rows):
    again = Evaluation(action="submit", verdict=Verdict(status="incorrect"))
    imported = Imported(origin="f.py", kernel_code="k", verdict=correct(3.0))
    episode, _, evaluations = rows([imported, Regraded(evaluation=again, settings={"precision": "fp16"})])
    assert pick(episode, "status speedup original_status original_speedup") == (
        "incorrect",
        None,
        "correct",
        3,
    )
    assert pick(episode, "precision regrades imported") == ("fp16", 1, True)
    assert json.loads(episode["settings"]) == {"precision": "fp16"}
    assert [pick(row, "origin final") for row in evaluations] == [("import", False), ("regrade", True)]


def test_half_a_surrogate_pair_and_a_huge_number_do_not_stop_the_table(rows):
    episode, turns, _ = rows([reply(1, text="a\ud83d").model_copy(update={"tokens_in": 2**70})])
    assert turns[0]["text"] == "a\\ud83d"
    assert pick(episode, "tokens_in tokens_out") == (None, 10)


def test_a_verdict_that_holds_a_nan_is_still_the_final_one(rows):
    events = played(Verdict(status="incorrect", max_abs_err=float("nan")))
    _, _, evaluations = rows([load_event(dump_event(event)) for event in events])
    assert [row["final"] for row in evaluations] == [False, True]


def test_each_workload_of_a_final_verdict_has_a_row(tmp_path):
    def workloads(verdict, problem):
        Journals((replace(plan("e"), problem=problem), played(verdict))).write(
            run := tmp_path / str(verdict.speedup)
        )
        table = pq.read_table(run / "workloads.parquet").to_pylist()
        return [pick(row, "workload sizes status speedup") for row in table]

    plain = plan("e").problem
    sized = plain.model_copy(update={"workloads": [Workload(name=f"n={n}", sizes={"n": n}) for n in (1, 2)]})
    results = [
        WorkloadResult(name=f"n={n}", timed=True, held_back=False, status="correct", speedup=n * n)
        for n in (1, 2)
    ]
    assert workloads(correct(3.0), plain) == [("default", "{}", "correct", 3)]
    assert workloads(correct(2.0, workloads=results), sized) == [
        ("n=1", '{"n": 1}', "correct", 1),
        ("n=2", '{"n": 2}', "correct", 4),
    ]
    assert [row[2] for row in workloads(Verdict(status="compile_error"), sized)] == ["compile_error"] * 2
