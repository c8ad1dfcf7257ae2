"""`export --format kernels`. The kernels only call PyTorch, which saves building them."""

import json
import subprocess
import sys

import pytest

from kernelsweep.agents.events import Imported
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.analysis.reviews import Review, store_review
from kernelsweep.evaluator.records.verdict import Flag, Verdict
from kernelsweep.problems.record import Problem
from kernelsweep.problems.workloads import Workload
from kernelsweep.sweep.config.schema import Config, Variant
from kernelsweep.sweep.plan import EpisodeMaker, Plan
from kernelsweep.sweep.store.directory import create_run
from tests.exchange.runs import DOUBLE, command, kernel
from tests.formats.samples import BACKWARD, ENTRIES, sample

PLAIN = Problem(name="1_double", source=DOUBLE, level=1)
FLAG = Flag(name="side_stream", severity="review", evidence="It used another stream.")
# Every script in one process, which saves importing torch for each.
WITHOUT_KERNELSWEEP = """
import contextlib, io, json, pathlib, runpy, sys
sys.modules.update(kernelsweep=None, pydantic=None)
results = {}
for script in pathlib.Path(sys.argv[1]).glob("*/run.py"):
    name = json.loads(script.with_name("result.json").read_text())["problem"]
    sys.argv = [str(script), "--calls", "1", "--trials", "2", *([] if "popcorn" in name else ["--json"])]
    with contextlib.redirect_stdout(io.StringIO()) as said:
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            results[name] = ending.code, said.getvalue()
print(json.dumps(results))
"""


def entry(code="", speedup=1.0, problem=PLAIN, variant="fp32", review=None, **verdict):
    verdict = Verdict(**{"status": "correct", "speedup": speedup, "device": "A", **verdict})
    return problem, variant, Imported(origin="test", kernel_code=code, verdict=verdict), review


def exported(root, *entries):
    variants = {name: Variant(backend="cpp", precision=name) for name in ("fp32", "bf16")}
    variants["eval"] = Variant(backend="cpp", eval_mode=True)
    config = Config(models={"careful": ModelSettings(id="scripted/careful")}, variants=variants)
    maker = EpisodeMaker(config)
    episodes = [maker.make("careful", *each[:2], number) for number, each in enumerate(entries)]
    with create_run(root / "run", Plan(config, episodes)) as run:
        for episode, (_, _, event, decision) in zip(episodes, entries, strict=True):
            run.journals.append(episode.episode_id, event)
            if decision:
                seen = {"status": event.verdict.status, "flags": event.verdict.flags}
                store_review(
                    run.path, Review(episode_id=episode.episode_id, decision=decision, reason="", **seen)
                )
    return command("export", root / "run", "--format", "kernels", "-o", root / "out")


def kernels(root):
    return {file.parent.name: file.read_text() for file in root.glob("out/*/kernel.py")}


@pytest.mark.parametrize(
    ("rival", "wins"),
    [
        ({"speedup": 3.0}, True),
        ({"speedup": 1.5}, False),
        ({"speedup": 3.0, "flag_details": [FLAG]}, False),
        ({"speedup": 3.0, "flag_details": [FLAG], "review": "accept"}, True),
        ({"speedup": 3.0, "review": "reject"}, False),
        ({"speedup": None, "status": "rejected", "review": "accept"}, False),
        ({"speedup": None, "status": "incorrect"}, False),
    ],
)
def test_the_best_is_the_fastest_that_flags_and_reviews_allow(tmp_path, rival, wins):
    assert exported(tmp_path, entry("rival", **rival), entry("steady", 2.0)) == 0
    assert kernels(tmp_path) == {"level1_1_double": "rival" if wins else "steady"}


def test_devices_and_precisions_are_never_compared(tmp_path):
    exported(tmp_path, entry("a", 2.0), entry("b", 3.0, device="B"), entry("half", 4.0, variant="bf16"))
    assert kernels(tmp_path) == {
        "level1_1_double_A_fp32": "a",
        "level1_1_double_B_fp32": "b",
        "level1_1_double_A_bf16": "half",
    }


def test_a_flagged_kernel_with_no_rival_and_a_scripted_model_are_labelled(tmp_path, capsys):
    exported(tmp_path, entry(flag_details=[FLAG]))
    assert "awaits review" in capsys.readouterr().err
    row = (tmp_path / "out/README.md").read_text().splitlines()[-1]
    assert row == "| level1_1_double | careful (scripted) | A | fp32 | 1x | side_stream (awaits review) |"


def test_a_run_with_no_correct_kernel_writes_nothing(tmp_path, capsys):
    assert exported(tmp_path, entry(speedup=None, status="incorrect")) == 2
    assert "nothing to export" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


POPCORN = """\
import torch
from kernelbench.distributed_collectives import default_device
HIDDEN = 16
class Model(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.layer = torch.nn.Linear(hidden, hidden)
    def forward(self, x, index):
        return self.layer(x) * 1e-6, {"index": index + 1}
def get_inputs():
    rows = [popcorn_pri.trial_dim(500) for _ in range(2)]
    return [torch.randn(rows[0], HIDDEN, device=default_device()), torch.arange(rows[1])]
def get_init_inputs():
    return [HIDDEN]
"""
# It uses the problem's names without importing them, and draws its weights in another order.
POPCORN_KERNEL = """\
print("Building.")
class ModelNew(torch.nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.spare, self.layer = torch.nn.Linear(2, 2), torch.nn.Linear(HIDDEN, hidden)
    def forward(self, x, index):
        assert len(x) == len(index) and x.dtype == torch.bfloat16
        return self.layer(x) * 1e-6, {"index": 1 + index}
"""
ENDINGS = {**ENTRIES, BACKWARD: ""}
SCALING = """\
import torch, types
def scaled(x, w):
    return x * w * {factor}
def backward(upstream, x, w):
    return upstream * w, (upstream * x).sum(0) * {factor}
extension = types.SimpleNamespace(scale=lambda x, w, y: y.copy_(scaled(x, w)))
"""


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """By the problem's name, its script's exit code and output, in a folder that has been moved."""
    root = tmp_path_factory.mktemp("kernels")
    workloads = [Workload(name=f"size={size}", sizes={"size": size}) for size in (8, 9)]
    sized = Problem(name="sized", source="size = 8\n" + DOUBLE.replace("64", "size"), workloads=workloads)
    entries = [entry(kernel("x * (2 if len(x) == 8 and not self.training else 3)"), 1.0, sized, "eval")]
    for name, code in (
        ("déjà/popcorn", POPCORN_KERNEL),
        ("zero popcorn", POPCORN_KERNEL.replace("1e-6", "0")),
    ):
        entries.append(entry(code, problem=Problem(name=name, source=POPCORN), variant="bf16"))
    for kind, ending in ENDINGS.items():
        for factor in (1, 1.5):
            problem = sample(kind).model_copy(update={"name": f"{kind} {factor}"})
            entries.append(entry(SCALING.format(factor=factor) + ending, problem=problem))
    exported(root, *entries)
    words = [sys.executable, "-I", "-c", WITHOUT_KERNELSWEEP, (root / "out").rename(root / "moved")]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_script_checks_and_times_with_no_kernelsweep(scripts):
    code, said = scripts["déjà/popcorn"]
    title, result = said.splitlines()
    assert (code, title) == (0, "déjà/popcorn, by careful (scripted)")
    assert result.startswith("correct, reference ")
    code, said = scripts["zero popcorn"]
    assert code == 1
    assert "incorrect, trial 1: output[0] is wrong at" in said


def test_the_script_covers_every_workload_in_the_variants_mode(scripts):
    code, said = scripts["sized"]
    result = json.loads(said)
    assert (code, result["correct"], result["speedup"]) == (1, False, None)
    passed, failed = result["workloads"]
    assert passed["speedup"] == pytest.approx(passed["ref_time_us"] / passed["kernel_time_us"])
    assert (failed["workload"], failed["error"]) == (
        "size=9",
        "trial 1: output is wrong at 81 of 81 elements",
    )


@pytest.mark.parametrize("kind", ENDINGS)
def test_the_script_follows_each_formats_calling_convention(scripts, kind):
    (right_code, right), (wrong_code, wrong) = scripts[f"{kind} 1"], scripts[f"{kind} 1.5"]
    assert (right_code, wrong_code) == (0, 1)
    assert json.loads(right)["speedup"] > 0
    assert kind != BACKWARD or "the gradient of weight is wrong" in wrong
