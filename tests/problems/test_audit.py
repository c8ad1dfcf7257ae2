"""Each finding against a problem that has the fault, and against its nearest neighbour that has not."""

from contextlib import closing

import pytest

from kernelsweep.evaluator.isolation.level import containment_level, weakness
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.station.station import Station
from kernelsweep.problems.record import Problem

BACKENDS = ["cpp", pytest.param("cuda", marks=pytest.mark.gpu)]
TEMPLATE = """
import os, time, torch
from torch import nn
{top}
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}
    def forward(self, x, *rest):
        {forward}
ROWS = 4096  # on a CPU: 64
def get_inputs():
    return [{inputs}]
def get_init_inputs():
    return []
"""


def problem(forward, inputs="torch.randn(ROWS, 512)", init="pass", top=""):
    return TEMPLATE.format(forward=forward, inputs=inputs, init=init, top=top)


POSITIVE = "torch.rand(ROWS, 512)"
LINEAR = "self.linear = nn.Linear(512, 512)"
REPEATED = "torch.randn(ROWS, 512), torch.randint(ROWS, (ROWS,))"
SEEDED = "torch.randn(ROWS, 512, generator=torch.Generator(torch.empty(0).device).manual_seed(7))"
JITTERED = "torch.randn(popcorn_pri.jitter_int(ROWS), 512)"

SOUND = {
    "relu": problem("return x.relu()"),
    "in_place": problem("return x.mul_(2)"),
    "dropout": problem("return nn.functional.dropout(x)"),
    "stateful": problem("self.h = self.h + x; return self.h", init="self.h = 1"),
    "batch_norm": problem("return self.norm(x)", inputs=POSITIVE, init="self.norm = nn.BatchNorm1d(512)"),
    "zero_bias": problem("return x.sin() + self.b", init="self.b = nn.Parameter(torch.zeros(512))"),
    "coin": problem("return x.sum() > 0"),
    "one_output_is_constant": problem("return {'y': x.sin(), 'n': 3}", inputs="torch.randn(ROWS, 512), 2.5"),
    "needs_its_weights": problem(
        "return x * torch.linalg.cholesky(self.w.cpu())[0, 0].item() * 2",
        inputs="torch.randn(4 * ROWS, 512)",
        init="self.w = nn.Parameter(torch.eye(16))",
    ),
    "scatter": problem("return x.index_copy(0, rest[0], x * 2)", REPEATED),
    "eigenvectors": problem("return torch.linalg.eigh(x + x.mT)[1]", "torch.randn(ROWS, 32, 32)"),
    "quantiser": problem("return (x * 30).round() @ x.T"),
    "seeded_from_ours": problem("return x.sin()", SEEDED.replace("7", "int(torch.randint(999, ()))")),
    "optimiser": problem("x.sub_(rest[0], alpha=0.01)", "torch.randn(ROWS, 512), torch.randn(ROWS, 512)"),
    "jittered": problem("return x.sin()", inputs=JITTERED),
    "own_jitter": problem("return x.sin()", inputs="torch.randn(ROWS + int(torch.randint(9, ())), 512)"),
}
WEAK = {
    "relu_of_positives": ("identity", problem("return x.relu()", POSITIVE)),
    "wide_softmax": ("below_tolerance", problem("return x.flatten().softmax(0)", POSITIVE)),
    "underflow": ("below_tolerance", problem("return x.view(-1, 4096).cumprod(1)", POSITIVE)),
    "mean": ("ignores_input", problem("return x.mean()", "torch.rand(1024, 1024)")),
    "scaled_mean": (
        "ignores_input",
        problem("return x.square().mean()", "0.2 * torch.rand(()) * torch.rand(1024, 1024)"),
    ),
    "unused_layer": ("ignores_weights", problem("self.linear(x); return x.sin()", init=LINEAR)),
    "loop": ("launch_bound", problem("return torch.stack([v.sin() for v in x.view(-1, 16)[:1500]])")),
    "own_seed": ("reseeded", problem("return x.sin()", SEEDED)),
    "ones": ("altered_inputs", problem("return x.cumsum(1)", "torch.ones(ROWS, 512)")),
    "positions": ("altered_inputs", problem("return x.sin()", "torch.arange(ROWS * 512)")),
    "plain_number": (
        "altered_inputs",
        problem("return x**-self.steps", "1e4", "self.register_buffer('steps', torch.rand(ROWS, 512))"),
    ),
    "relu_of_negatives": ("altered_inputs", problem("return (-x).relu()", POSITIVE)),
    "tiny_step": (
        "effect_below_tolerance",
        problem(
            "x.sub_(rest[0], alpha=1e-5); return x.sin()", "torch.randn(ROWS, 512), torch.randn(ROWS, 512)"
        ),
    ),
    "sum_of_eigenvectors": (
        "several_answers",
        problem("return torch.linalg.eigh(x + x.mT)[1].sum(-1)", "torch.randn(ROWS, 32, 32)"),
    ),
    "many_way_ties": (
        "several_answers",
        problem("return x.gather(1, x.sign().topk(4).indices).sum(1)"),
    ),
    "ties_behind_arithmetic": ("several_answers", problem("return x.round().argsort(1) // 2")),
    "log": ("not_finite", problem("return x.log()")),
    "noisy": (
        "not_repeatable",
        problem("return x.sin() * (1 + next(NOISE))", top="NOISE = (n / 1e3 for n in range(99))"),
    ),
}
BAD = {
    "zero": ("constant_output", "is 0 for each", problem("return x.clamp(max=0).relu()")),
    "zero_of_any_shape": (
        "constant_output",
        "is 0 for each",
        problem("return 0 * x", "torch.randn(1 + int(torch.randint(99, ())), 512)"),
    ),
    "only_weights": ("constant_output", "the same", problem("return self.linear.weight * 2", init=LINEAR)),
    "cancels": ("constant_output", "rounding", problem("return nn.functional.layer_norm(x, [512]).mean(1)")),
    "sums_to_one": ("constant_output", "the same", problem("return x.softmax(1).sum(1)")),
    "all_nan": ("not_finite", "are NaN", problem("return (-x).sqrt()", "1 + torch.rand(ROWS, 512)")),
    "unseeded": ("not_repeatable", "differ", problem("return x * x.new_tensor([*os.urandom(512)])")),
    "raises": ("will_not_run", "line 10: return x @ x", problem("return x @ x")),
    "norm_of_one": (
        "will_not_run",
        "eval_mode",
        problem("return self.norm(x)", "torch.randn(1, 512)", "self.norm = nn.BatchNorm1d(512)"),
    ),
    "syntax": ("will_not_run", "SyntaxError", problem("return (")),
    "nothing": ("will_not_run", "nothing to compare", problem("pass")),
    "some_shapes": (
        "will_not_run",
        "only some of its own shapes",
        problem("return x.view(FIRST.setdefault(0, len(x)), 512).sin()", JITTERED, top="FIRST = {}"),
    ),
    "ranks": ("will_not_run", "several ranks", problem("torch.distributed.all_reduce(x); return x")),
    "huge": ("out_of_memory", "not fit", problem("return x", "torch.randn(1 << 20, 1 << 20)")),
    "private_file": ("will_not_run", "where submissions run", problem("return x.sin()", top="open('DATA')")),
}


@pytest.fixture(scope="module", params=BACKENDS)
def rows(request, check, tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")
    (folder / "data").touch()
    sources = SOUND | {name: case[-1] for name, case in (WEAK | BAD).items()}
    if request.param == "cuda":
        del sources["huge"]  # on a shared card this is rightly put down to the neighbours
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source.replace("DATA", str(folder / "data")))
    return check(folder, "--backend", request.param)


@pytest.mark.parametrize("name", SOUND)
def test_sound_problems_pass(rows, name):
    assert (rows[name]["status"], rows[name]["findings"]) == ("ok", [])
    assert rows[name]["shapes_vary"] == ("jitter" in name)


@pytest.mark.parametrize("name", WEAK)
def test_weak_problems_carry_a_note(rows, name):
    assert [finding["name"] for finding in rows[name]["findings"]] == [WEAK[name][0]], rows[name]
    assert rows[name]["status"] == "weak"


@pytest.mark.parametrize("name", BAD)
def test_unusable_problems_say_why(rows, name):
    if name not in rows or (name == "private_file" and weakness(containment_level())):
        pytest.skip("cannot be shown on this machine")
    assert rows[name]["status"] == "bad_problem", rows[name]
    [finding] = rows[name]["findings"]
    assert finding["name"] == BAD[name][0] and BAD[name][1] in finding["evidence"], finding


def test_arguments_and_results_are_described_by_name(rows):
    row = rows["one_output_is_constant"]
    shape = row["inputs"][0].removeprefix("x: float32 ")
    assert shape in ("[64, 512]", "[4096, 512]") and row["inputs"][1] == "rest[0]: float 2.5"
    assert row["outputs"] == [f"output['y']: float32 {shape}", "output['n']: int"]


def test_what_must_be_written_in_place_is_named(rows):
    assert rows["optimiser"]["written"] == ["x"]
    assert rows["batch_norm"]["written"] == ["the buffer norm.running_mean", "the buffer norm.running_var"]
    assert rows["in_place"]["written"] == rows["relu"]["written"] == []
    assert rows["batch_norm"]["training"] and not rows["relu"]["training"]


def test_an_imported_model_is_shown_and_can_be_audited_in_eval_mode(check, tmp_path):
    inputs = (
        "import torch\ndef get_inputs(): return [torch.randn(1, 4096)]\ndef get_init_inputs(): return [4096]"
    )
    (tmp_path / "imported.py").write_text(f"from torch.nn import BatchNorm1d as Model\n{inputs}")
    (tmp_path / "own.py").write_text(problem("return -x"))
    rows = check(tmp_path, "--backend", "cpp", "--eval-mode")
    assert "class BatchNorm1d(" in rows["imported"]["imported_source"]
    assert not rows["own"]["imported_source"] and not rows["imported"]["training"]


def test_a_hang_or_a_crash_costs_only_its_own_problem(kernelsweep_command, tmp_path):
    for name, forward in [
        ("1_hang", "time.sleep(1e6)"),
        ("2_crash", "os._exit(7)"),
        ("3_[red]", "return -x"),
    ]:
        (tmp_path / f"{name}.py").write_text(problem(forward))
    done = kernelsweep_command(
        "check", tmp_path, "--backend", "CPP", "--timeout", 4, KERNELSWEEP_CACHE_DIR=tmp_path / "cache"
    )
    assert done.returncode == 0, done.stderr
    assert "did not return within 4 s" in done.stdout and "exit code 7" in done.stdout
    assert "3_[red]" in done.stdout and done.stdout.endswith("1 ok, 2 bad_problem.\n")
    assert done.stderr.splitlines()[-1] == "[3/3] 3_[red]: ok"


def test_audits_are_cached_unless_they_may_be_down_to_the_machine(tmp_path, monkeypatch):

    monkeypatch.setenv("KERNELSWEEP_CACHE_DIR", str(tmp_path / "cache"))
    needed = tmp_path / "needed"
    source = problem("return x.sin()", top=f"assert os.path.exists({str(needed)!r})")

    def usable(**settings):
        chosen = EvalSettings(backend="cpp", **settings)
        job = Job(action="audit", problem=Problem(name="p", source=source), settings=chosen)
        return station.run(job).audit.usable

    with closing(Station("cpu")) as station:
        assert not usable()
        needed.touch()
        assert usable()
        needed.unlink()
        assert usable() and usable(trials=9)
        assert not usable(precision="bf16")
        [entry] = (tmp_path / "cache/audits").iterdir()
        entry.write_text(entry.read_text()[:10])
        assert not usable()


@pytest.mark.slow
def test_what_fails_beside_other_problems_is_tried_again_alone(check, tmp_path):
    first_time = (
        f"if not os.path.exists(MARK := {str(tmp_path / 'mark')!r}): os.mkdir(MARK); raise MemoryError"
    )
    (tmp_path / "crowded.py").write_text(problem("return -x", top=first_time))
    (tmp_path / "other.py").write_text(problem("return -x"))
    rows = check(tmp_path, "--backend", "cpp", "--jobs", 2)
    assert [(name, row["status"]) for name, row in rows.items()] == [("other", "ok"), ("crowded", "ok")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere"),
        (["--jobs", 0], "--jobs"),
        (["--jobs", 2, "--address", "auto"], "--jobs"),
        (["--address", "ray://head"], "HOST:PORT"),
        (["--ids", "x"], "ids"),
        (["--levels", 9], "levels"),
    ],
)
def test_bad_usage_exits_with_two(kernelsweep_command, arguments, cause):
    done = kernelsweep_command("check", "--json", *arguments)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
