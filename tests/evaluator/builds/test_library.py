"""Reading libraries that the real nvcc has built."""

import subprocess

import pytest

from benchmarks.device_code import device_code
from kernelsweep.evaluator.backends.backend import HeaderLibrary
from kernelsweep.evaluator.build.extensions import language_of
from kernelsweep.evaluator.build.library import device_source_folders, string_constants
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.judge.tracing import _holds_kernel

KERNELS = """
extern "C" __global__ void fused_add(float* x) { x[0] += 2; }
extern "C" __global__ void add(float* x) { x[0] += 1; }
static __global__ void hidden(float* x) { x[0] = 3; }
template <class F> __global__ void each(F f, float* x) { f(x); }
void run(float* x) {
  hidden<<<1, 1>>>(x);
  each<<<1, 1>>>([] __device__(float* y) { y[0] = 4; }, x);
}
"""


def compiled(folder, source, *flags):
    tools = find_toolchain(with_cuda=True)
    (folder / "a.cu").write_text(source)
    argv = [tools.nvcc, "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", "-cudart=none", "-Xlinker=-s", *flags]
    subprocess.run([*argv, "a.cu", "-o", "a.so"], cwd=folder, env=tools.env, check=True)
    return (folder / "a.so").read_bytes()


@pytest.mark.nvcc
@pytest.mark.parametrize("level", ["-O0", "-O3"])  # the second lets the linker merge `add` into `fused_add`
def test_a_stripped_library_holds_every_kernel_under_the_name_that_it_runs_by(tmp_path, level):
    library = compiled(tmp_path, KERNELS, "--extended-lambda", level)
    names = [name.removeprefix("sm_90 ") for name in device_code(tmp_path / "a.so")]
    assert len(names) == 4
    assert [name for name in names if not _holds_kernel(library, name)] == []
    assert not _holds_kernel(library, "hidden(int*)")
    assert not _holds_kernel(library, "cudaLaunchKernel")  # a symbol that it only imports


@pytest.mark.nvcc
@pytest.mark.parametrize(("body", "language"), [("x[0] = square(x[1]);", "tiles"), ("x[0] = 1;", None)])
def test_a_language_is_told_by_instructions_and_not_by_a_mention(tmp_path, body, language):
    headers = tmp_path / "headers"
    (headers / "ops").mkdir(parents=True)
    (headers / "ops/square.h").write_text("__device__ inline float square(float x) { return x * x; }")
    source = f"""#include <ops/square.h>
const char* mention() {{ return "{headers}/ops"; }}
__global__ void first(float* x) {{ x[0] = 2; }}
__global__ void second(float* x) {{ {body} }}
__global__ void third(float* x) {{ x[0] = 3; }}
"""
    library = compiled(tmp_path, source, f"-I{headers}", "-lineinfo", "--no-compress")
    assert tmp_path in device_source_folders(library)
    assert language_of(library, [HeaderLibrary("tiles", "1", [headers])]) == language


@pytest.mark.parametrize("library", [b"", b"not a library", b"\x7fELF\x02\x01\x01" + b"\xff" * 200])
def test_an_unreadable_library_holds_nothing(library):
    assert not any(string_constants(library))
    assert device_source_folders(library) == set()
