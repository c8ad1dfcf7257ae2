"""Whose a kernel is, from real compilers and with no GPU."""

import json
import subprocess
import sys

import pytest

from kernelsweep.evaluator.judge.tracing import ownership
from kernelsweep.evaluator.records.build import Build, Extension
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer.messages import Activity, Trace
from tests.evaluator.cases.case import RELU

SCRIPT = """
import json, pathlib, triton
from triton.backends.compiler import GPUTarget
from torch._inductor.codecache import PyCodeCache
from kernelsweep.evaluator.backends.backend import BACKENDS

backend = BACKENDS["triton"]
backend.prepare(pathlib.Path("jit").absolute(), "9.0")

def build(name, value, heading=""):
    text = f"import triton\\nimport triton.language as tl\\n{heading}\\n@triton.jit\\n"
    kernel = getattr(PyCodeCache.load(f"{text}def {name}(x):\\n    tl.store(x, {value})\\n"), name)
    triton.compile(triton.compiler.ASTSource(kernel, {"x": "*fp32"}), target=GPUTarget("cuda", 90, 32))

INDUCTOR = "from torch._inductor.runtime import triton_heuristics"
build("made_up", 1.0)
build("made_up_0", 1.0, INDUCTOR)
build("fused_0", 2.0)
build("fused_0", 3.0, INDUCTOR)

print(json.dumps(backend.compiled_kernels()))
"""


def test_inductors_kernels_are_told_from_the_submissions(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    (script := tmp_path / "submission.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout.splitlines()[-1])
    assert kernels == {"made_up": True, "made_up_0": True, "fused_0": False}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("plain", True),
        ("void tiles::run<float>(float*)", True),
        ("void tiles::run<double>(double*)", False),
        ("commented", False),
        ("inductors", False),
    ],
)
def test_an_extensions_kernels_are_its_whole_symbols(name, own, tmp_path):
    names = b'const char* names[] = {"plain", "inductors", "_ZN5tiles3runIfEEvPT_"};'
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-"], input=names, cwd=tmp_path, check=True)
    library = (tmp_path / "a.out").read_bytes()
    build = Build(extensions=[Extension(request_key="k", module_name="m", library=library)])
    job = Job(
        action="check", problem=RELU.problem, settings=EvalSettings(), source="# commented()", build=build
    )
    trace = Trace(activities=[], complete=True, peak_bytes=0, compiled={"inductors": False})
    assert ownership(job, trace)(Activity(name=name, time_us=1)) is own
