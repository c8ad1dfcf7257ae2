"""With the real evaluator. The submissions only call PyTorch, which saves building them."""

import json

from tests.exchange.runs import checkout, column, command, kernel, result, rows

QUICK = (
    "trials=1",
    "timing_budget_s=0.05",
    "compile_baseline=false",
    "evaluator.require_custom_kernel=false",
)


def imported(tmp_path, kernels, results):
    assert (
        command("import", checkout(tmp_path, kernels, results), "--backend", "cpp", "-o", tmp_path / "run")
        == 0
    )
    return tmp_path / "run"


def test_regrading_replaces_verdicts_keeps_the_old_ones_and_shows_the_change(tmp_path, capsys):
    kernels = {(1, 0): kernel("x + x"), (1, 1): kernel("2.002 * x"), (1, 2): "def (", (2, 0): kernel("0 * x")}
    good = {"correct": True, "runtime": 1.0}
    silent = result(3, compiled=False, kernelsweep_status="no_submission")
    run = imported(
        tmp_path, kernels, {"1": [result(0, **good), result(1, **good), silent], "2": [result(**good)]}
    )
    assert command("regrade", run, *QUICK) == 0
    assert column(run, "status") == ["correct", "incorrect", "compile_error", "no_submission", "bad_problem"]
    assert column(run, "original_status") == ["correct", "correct", None, None, "correct"]
    assert rows(run)[0]["speedup"] > 0
    (device,) = set(column(run, "device"))
    assert device not in (None, "Old GPU")
    shown = capsys.readouterr().out
    assert "Regraded 5; 3 changed" in shown
    assert "correct to incorrect: 1" in shown

    assert command("regrade", run, "--json", *QUICK, "atol=0.01", "rtol=0.01") == 0
    second = json.loads(capsys.readouterr().out)[1]
    assert (second["before"]["status"], second["after"]["status"], second["changed"]) == (
        "incorrect",
        "correct",
        True,
    )
    history = [row["status"] for row in rows(run, "evaluations") if row["sample"] == 1]
    assert history == ["correct", "incorrect", "correct"]


def test_an_interrupted_pass_is_finished_before_another_starts(tmp_path):
    run = imported(tmp_path, {(1, 0): "def (", (1, 1): "def )"}, None)
    journal = run / "journals" / f"{rows(run)[1]['episode_id']}.jsonl"
    untouched = journal.read_bytes()
    command("regrade", run, *QUICK)
    journal.write_bytes(untouched + b'{"at": 17')
    command("regrade", run, *QUICK)
    assert column(run, "regrades") == [1, 1]
    command("regrade", run, *QUICK)
    assert column(run, "regrades") == [2, 2]


def test_bad_settings_change_nothing(tmp_path, capsys):
    run = imported(tmp_path, {(1, 0): kernel("x + x")}, None)
    assert command("regrade", run, "atoll=1") == 2
    assert "Did you mean atol?" in capsys.readouterr().err
    assert command("regrade", run, "precision=fp8") == 2
    assert command("regrade", tmp_path) == 2
    assert column(run, "regrades") == [0]
