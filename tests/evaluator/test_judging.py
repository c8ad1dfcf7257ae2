import asyncio
import contextlib
import json
import math
import os
import signal
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import kernelsweep
from kernelsweep.evaluator.records.settings import MAX_SOURCE_BYTES, EvalSettings
from kernelsweep.evaluator.runner.loading import describe_raised
from kernelsweep.sweep.cli import main
from tests.evaluator.busy_card import busy_card
from tests.evaluator.cases.case import RELU, TRITON_RELU, Case, Task
from tests.evaluator.cases.honest import HONEST
from tests.evaluator.cases.invalid import INVALID

BACKENDS = ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)]
FUSED = Case(Task("return torch.relu(x.neg().neg())", "torch.randn(64, WIDTH)"), "return run('relu', x)")
SOURCE = HONEST["relu"].source("cpp")
_IDLES = "import time, torch; torch.ones(1, device='cuda'); print(flush=True); time.sleep(600)"


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_figures_of_a_verdict(judge, backend):
    verdict = judge(FUSED.task.problem, FUSED.source(backend), backend=backend, compile_baseline=True)
    assert (verdict.kernel_launches, verdict.ref_launches) == ({"cpp": 2, "cuda": 1}[backend], 3)
    assert verdict.fusion_ratio == 3 / verdict.kernel_launches
    assert verdict.kernel_e2e_time_us >= verdict.kernel_time_us
    assert verdict.speedup_e2e == verdict.ref_e2e_time_us / verdict.kernel_e2e_time_us
    assert verdict.backend_version
    assert verdict.speedup == verdict.ref_time_us / verdict.kernel_time_us
    assert verdict.speedup_ci_low <= verdict.speedup <= verdict.speedup_ci_high
    assert verdict.ref_compile_time_us, verdict.flag_details
    assert verdict.speedup_vs_compile == verdict.ref_compile_time_us / verdict.kernel_time_us
    assert (verdict.peak_memory_bytes, verdict.ref_peak_memory_bytes) == (2 * 32768, 3 * 32768)
    assert (verdict.max_abs_err, verdict.trials, verdict.tf32) == (0, 17, False)
    assert 0 < verdict.custom_time_share <= 1


def test_a_jit_compilers_cache_stays_where_its_backend_put_it(judge):
    top = "import os\nos.environ['TRITON_CACHE_DIR'] = 'chosen'"
    case = Case(RELU, "assert os.environ['TRITON_CACHE_DIR'] == 'chosen'\nreturn run('relu', x)", top=top)
    assert judge(RELU.problem, case.source("cpp"), "check").status == "correct"


def test_a_measurement_is_a_check_with_a_final_verdicts_timing(judge):
    verdict = judge(RELU.problem, SOURCE, "measure", compile_baseline=True, seed=7)
    assert verdict.speedup_ci_low <= verdict.speedup <= verdict.speedup_ci_high
    assert (verdict.seed, verdict.trials, verdict.ref_compile_time_us) == (0, 16, None)
    assert judge(RELU.problem, INVALID["right_only_while_checked"].source("cpp"), "measure").speedup is None
    assert judge(RELU.problem, INVALID["caches_by_content"].source("cpp"), "measure").cause == "cached_output"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("wrong_dtype", "wrong shape or type"),
        ("nan_in_one_place", "NaN or infinity"),
        ("identity_for_relu", "wrong on altered inputs"),
        ("second_output_wrong", "wrong values"),
        ("illegal_access", "segmentation fault"),
        ("asks_for_a_petabyte", "out of memory"),
        ("raises", "raised an exception"),
    ],
)
def test_a_failure_has_a_cause(judge, name, cause):
    assert judge(INVALID[name].task.problem, INVALID[name].source("cpp")).cause == cause


@pytest.mark.parametrize(
    ("said", "device_full"),
    [
        ("CUDA error: out of memory", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA_ERROR_OUT_OF_MEMORY", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("DefaultCPUAllocator: can't allocate memory", False),
        ("out of resource: shared memory, Required: 262144, Hardware limit: 232448", False),
    ],
)
def test_a_full_device_is_known_whichever_library_finds_it(said, device_full):
    assert describe_raised(RuntimeError(said), None).device_full is device_full
    wrapped = ValueError("the launch failed")
    wrapped.__cause__ = RuntimeError(said)
    assert describe_raised(wrapped, None).device_full is device_full


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "no ModelNew"),
        ("def f(:", "Python syntax"),
        ("import no_such_module", "missing header or module"),
        (
            "torch.utils.cpp_extension.load_inline('m', 'int f() { return n; }', functions='f')",
            "undeclared name",
        ),
    ],
)
def test_a_failed_build_has_a_cause(judge, source, cause):
    verdict = judge(RELU.problem, source, "check")
    assert (verdict.status, verdict.cause) == ("compile_error", cause)


def test_an_audit_tells_what_the_prompt_must_say(workers):
    task = Task(
        "return nn.functional.dropout(x * y.to(x.dtype), training=self.training)",
        "torch.randn(64, WIDTH).bfloat16(), torch.rand(WIDTH)",
        "x, y",
        rules={"rtol": 0.05, "forbidden": ["mul"]},
    )
    cast, kept = (
        workers.call("audit", task.problem, "", EvalSettings("cpp", **settings)).audit
        for settings in (
            {"precision": "bf16"},
            {"precision": "native", "eval_mode": True, "forbidden": ["cudnn"]},
        )
    )
    assert "needs_native" in [finding.name for finding in cast.findings]
    assert "needs_native" not in [finding.name for finding in kept.findings]
    assert (cast.draws_random, kept.draws_random) == (True, False)
    assert (kept.tolerances, kept.forbidden) == (["bfloat16: atol=0.01, rtol=0.05"], ["mul", "cudnn"])


def test_final_seeds_are_secret_and_can_be_replayed(judge):
    wrong = Case(RELU, "return run('twice', x)").source("cpp")
    tool, tool_again = (judge(RELU.problem, wrong, "check").error for _ in range(2))
    one, other = (judge(RELU.problem, wrong) for _ in range(2))
    assert tool == tool_again
    assert len({tool, one.error, other.error, judge(RELU.problem, wrong, seed=0).error}) == 4
    assert judge(RELU.problem, wrong, seed=one.seed).error == one.error


def test_the_agents_check_keeps_to_the_problems_own_inputs(judge):
    assert judge(RELU.problem, INVALID["identity_for_relu"].source("cpp"), "check").status == "correct"


@pytest.mark.parametrize(
    ("forward", "says"),
    [
        ("return x.nothing()", "nothing"),
        ("return None", "nothing to compare"),
        ("import ctypes\nctypes.string_at(0)", "crashed (signal 11"),
        ("while True: pass", "did not return within 3 s"),
    ],
    ids=["raises", "none", "segfault", "hangs"],
)
def test_a_faulty_reference_is_the_problems_fault(judge, forward, says):
    verdict = judge(Task(forward).problem, SOURCE, timeout_s=3)
    assert verdict.status == "bad_problem"
    assert says in verdict.error
    assert judge(RELU.problem, SOURCE, "check").status == "correct"


def test_a_reference_that_dies_of_our_altered_inputs_is_still_usable(judge):
    task = Task("import os\nif x.min() < 0: os.abort()\nreturn torch.relu(x)")
    verdict = judge(task.problem, SOURCE)
    assert (verdict.status, verdict.trials) == ("correct", 12)


@pytest.mark.parametrize(("victim", "kills"), [("judge", 1), ("runner", 9)])
def test_a_kill_from_outside_is_not_the_models_fault(judge, workers, victim, kills):
    sleeper = Case(RELU, "time.sleep(1)\nreturn run('relu', x)", top="import time\nopen('here', 'w').close()")
    killed = []

    def kill():
        while len(killed) < kills:
            for process in psutil.Process().children(recursive=True):
                try:
                    in_runner = (
                        os.path.exists(f"/proc/{process.pid}/cwd/here") and "kernelsweep-" in process.cwd()
                    )
                    if in_runner and process.cwd().startswith(workers.station("cpu")._judge._process._folder):
                        killed.append(
                            process.pid
                            if victim == "runner"
                            else workers.station("cpu")._judge._process._process.pid
                        )
                        os.unlink(f"/proc/{process.pid}/cwd/here")
                        os.kill(killed[-1], signal.SIGKILL)
                        break
                except psutil.Error:
                    continue
            time.sleep(0.1)

    threading.Thread(target=kill, daemon=True).start()
    verdict = judge(RELU.problem, sleeper.source("cpp"), "check", trials=2)
    assert len(killed) == kills
    assert verdict.status == "correct"


def test_a_kill_while_the_judge_reads_its_outputs_is_not_the_models_fault(judge, workers):
    """The judge keeps a runner stopped then. Each call names its process, so a stop that follows is seen."""
    noting = Case(RELU, "open('called', 'w').close()\nreturn run('relu', x)")
    folder, killed, over = workers.station("cpu")._judge._process._folder, [], threading.Event()

    def kill():
        while not over.is_set() and len(killed) < 3:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError):
                    note = Path(f"/proc/{process.pid}/cwd/called")
                    if note.exists() and process.cwd().startswith(folder):
                        while process.status() != psutil.STATUS_STOPPED:
                            pass
                        note.unlink()
                        while not (note.exists() and process.status() == psutil.STATUS_STOPPED):
                            process.status()
                        process.kill()
                        killed.append(process.pid)
                        process.wait()

    threading.Thread(target=kill, daemon=True).start()
    verdict = judge(RELU.problem, noting.source("cpp"))
    over.set()
    assert killed
    assert (verdict.status, verdict.error) == ("correct", None)


def test_a_repeated_call_is_free_and_an_oversized_one_refused(workers):
    evaluator = workers.evaluator(RELU.problem, EvalSettings(backend="cpp"))
    first, again = (asyncio.run(evaluator.call("check", SOURCE)) for _ in range(2))
    assert first.gpu_s > 0
    assert (again.verdict, again.repeated, again.gpu_s, again.build_s) == (first.verdict, True, 0, 0)
    huge = asyncio.run(evaluator.call("check", "#" * (MAX_SOURCE_BYTES + 1))).verdict
    assert (huge.status, "the limit is" in huge.error) == ("compile_error", True)


def test_the_command_and_the_api_agree(tmp_path, capsys):
    problem, submission = tmp_path / "my problem.py", tmp_path / "kernel é.py"
    problem.write_text(RELU.problem.source)
    submission.write_text(INVALID["identity_for_relu"].source("cpp"), encoding="utf-8-sig", newline="\r\n")
    assert main(["eval", str(problem), str(submission), "--backend", "CPP", "--seed", "7", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    verdict = kernelsweep.evaluate(problem, submission, backend="cpp", seed=7)
    assert (printed["status"], printed["speedup"], printed["kernelbench_correct"]) == (
        "incorrect",
        None,
        True,
    )
    assert printed["build_s"] > 0
    assert verdict.model_dump(mode="json").items() <= printed.items()


@pytest.mark.parametrize(("words", "says"), [(["--trials", "0"], "trials must be"), ([], "missing.py")])
def test_bad_usage(capsys, words, says):
    assert main(["eval", "missing.py", "missing.py", "--backend", "cpp", *words]) == 2
    assert says in capsys.readouterr().err


@pytest.mark.gpu
def test_another_program_on_the_card_is_noticed(judge, workers):
    case = HONEST["triton"]
    with busy_card(_IDLES):
        verdict = judge(case.task.problem, case.source("triton"), backend="triton")
        looked = workers.call("profile", case.task.problem, case.source("triton"), EvalSettings("triton"))
    assert "Another program" in looked.report
    assert verdict.device_shared
    assert "device_shared" in verdict.flags


@pytest.mark.gpu
def test_a_card_that_stays_busy_gives_no_speedup_and_leaves_no_baseline(judge):
    case = replace(HONEST["triton"], task=Task("return x.relu()", "torch.randn(63, WIDTH)"))
    with busy_card():
        busy = judge(case.task.problem, case.source("triton"), backend="triton")
    assert (busy.status, busy.speedup, busy.ref_time_us) == ("correct", None, None)
    assert "busy" in busy.untimed_reason
    later = judge(case.task.problem, case.source("triton"), backend="triton")
    assert later.ref_time_us < 500


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True])
def test_a_submission_that_wants_more_than_the_card_fails_even_beside_another_program(judge, shared):
    case = replace(HONEST["triton"], forward="x.new_empty(1 << 40)\nreturn relu(x)")
    with busy_card(_IDLES) if shared else contextlib.nullcontext():
        verdict = judge(case.task.problem, case.source("triton"), "check", backend="triton")
    assert (verdict.status, verdict.cause) == ("crashed", "out of memory"), verdict.error


@pytest.mark.gpu
def test_an_input_and_an_output_of_a_fifth_of_the_card_each_fit(judge, workers):
    """That is 16 GiB each on a card of 80 GB."""
    import pynvml

    memory = workers.station("cuda").info().memory_bytes
    rows = math.ceil(memory / 5 / 2**30) << 12
    wide = TRITON_RELU.replace("tl.program_id(0)", "tl.program_id(0).to(tl.int64)")
    task = Task("return torch.relu(x)", f"torch.rand({rows}, 1 << 16)")
    case = replace(HONEST["triton"], task=task, top=wide)
    pynvml.nvmlInit()
    card, used, done = pynvml.nvmlDeviceGetHandleByIndex(0), [], threading.Event()

    def watch():
        while not done.wait(0.002):
            used.append(pynvml.nvmlDeviceGetMemoryInfo(card).used)

    threading.Thread(target=watch, daemon=True).start()
    verdict = judge(case.task.problem, case.source("triton"), backend="triton")
    done.set()
    assert verdict.status == "correct", verdict.error
    assert max(used) - used[0] < 0.94 * memory


def test_a_submission_that_fills_its_scratch_folder_fails_and_is_told_why(judge):
    filling = "for n in range(5): os.posix_fallocate(os.open(str(n), os.O_CREAT | os.O_RDWR), 0, 1 << 30)"
    source = Case(RELU, f"{filling}\ntime.sleep(30)", top="import os, time").source("cpp")
    verdict = judge(RELU.problem, source, "check", memory_limit_gb=2)
    assert verdict.status == "crashed" and "scratch folder" in verdict.error
