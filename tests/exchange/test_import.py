import json

import pytest

from tests.exchange.runs import DOUBLE, checkout, column, command, kernel, result, rows

CODE = kernel("x + x")


def test_recorded_verdicts_become_rows(tmp_path, capsys):
    results = [
        result(0, correct=True, runtime=1.5),
        result(1, correctness_issue="Output mismatch"),
        result(2, compiled=False, compilation_error="timeout.h is missing"),
        result(3, runtime_error="bad argument"),
        result(4, compiled=False, cuda_error="illegal memory access"),
        result(5, compiled=False, other_error="Evaluation timed out"),
        result(9, correct=True, runtime=1.0),
    ]
    kernels = {(1, sample): CODE for sample in range(6)} | {(1, 6): "\ufeff" + CODE.replace("\n", "\r\n")}
    folder = checkout(tmp_path, kernels | {(2, 0): ""}, {"1": results, "2": result(compiled=False)})
    assert command("import", folder, "-o", tmp_path / "run") == 0
    statuses = [
        "correct",
        "incorrect",
        "compile_error",
        "crashed",
        "crashed",
        "timeout",
        "pending",
        "compile_error",
    ]
    assert column(tmp_path / "run", "status") == statuses
    assert column(tmp_path / "run", "kernel_code") == [CODE] * 7 + [""]
    first, second, *_ = rows(tmp_path / "run")
    assert (first["model"], first["problem"], first["level"], first["device"]) == (
        "my run",
        "1_double",
        1,
        "Old GPU",
    )
    assert (first["kernel_time_mean_us"], first["kernel_time_std_us"], first["speedup"]) == (1500, 250, None)
    assert (first["imported"], first["reference_code"], first["cost_usd"]) == (True, DOUBLE, None)
    assert (second["error"], second["kernel_time_mean_us"]) == ("Output mismatch", None)
    assert "8 imported, 1 of them with no recorded verdict, 1 results left out" in capsys.readouterr().out


def test_one_models_levels_can_be_joined(tmp_path, capsys):
    folders = [checkout(tmp_path, {(1, 0): CODE}, None, f"run{level}", level) for level in (1, 2)]
    assert command("import", *folders, "--model", "mine", "-o", tmp_path / "run") == 0
    assert [(row["model"], row["level"]) for row in rows(tmp_path / "run")] == [("mine", 1), ("mine", 2)]
    assert command("import", folders[0], folders[0], "-o", tmp_path / "twice") == 2
    assert "the same sample" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kernels", "results", "complaint"),
    [
        ({}, "{}", "holds no file named like"),
        ({(7, 0): CODE}, "{}", "level 1, problem 7"),
        ({(1, 0): CODE}, '{"1": [', "is not JSON"),
        ({(1, 0): CODE}, "[]", "must map problem ids"),
        ({(1, 0): CODE}, json.dumps({"1": {"compiled": True}}), "problem 1: correctness"),
    ],
)
def test_a_bad_run_is_refused_before_anything_is_written(tmp_path, capsys, kernels, results, complaint):
    folder = checkout(tmp_path, kernels, None)
    (folder / "eval_results.json").write_text(results)
    assert command("import", folder, "-o", tmp_path / "run") == 2
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_run_outside_its_checkout_needs_its_problems_named(tmp_path, capsys):
    (tmp_path / "a" / "b").mkdir(parents=True)
    folder = checkout(tmp_path, {(1, 0): CODE}, None).rename(tmp_path / "a" / "b" / "moved")
    assert command("import", folder, "-o", tmp_path / "run") == 2
    assert "--problems" in capsys.readouterr().err
    assert command("import", folder, "-o", tmp_path / "run", "--problems", tmp_path) == 0
    assert command("import", folder, "-o", tmp_path / "run", "--problems", tmp_path) == 2
