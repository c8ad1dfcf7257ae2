"""The machine's faults are never a submission's, and never cached."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kernelsweep.evaluator.build.builder import Builder
from kernelsweep.evaluator.build.pool import BuildContext, BuildPool
from kernelsweep.evaluator.build.toolchain import find_toolchain
from kernelsweep.evaluator.records.base import HarnessError
from tests.evaluator.builds.submissions import cpp_order, order, unique


def compiler_with(mark):
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if (
                process.name() == "cc1plus"
                and mark in (argv := process.cmdline())
                and "-fsyntax-only" not in argv
            ):
                return process
    return None


@pytest.mark.parametrize("stock_build", [False, True])
def test_a_killed_compiler_is_our_fault_and_is_not_remembered(builder, stock_build):
    mark = f"MARK_{unique()}"
    if stock_build:
        options = f"extra_cflags=['-D{mark}'], no_implicit_headers=True, is_python_module=False"
        asked = order(
            f"load_inline('e', '#include <regex>\\nstd::regex r(\"a\");', {options})", stock_build=True
        )
    else:
        asked = cpp_order("int f() { return 1; }", ["f"], options=f"extra_cflags=['-D{mark}']")
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(builder.build, asked)
        while not (compiler := compiler_with(mark)):
            assert not building.done(), building.result().error
            time.sleep(0.02)
        compiler.kill()
        with pytest.raises(HarnessError, match="killed"):
            building.result()
    again = builder.build(asked)
    assert (again.failure, again.compiled) == (None, 1)


def test_a_submission_cannot_pass_its_error_off_as_the_machines(builder):
    code = "#error No space left on device\n#error Killed signal terminated program cc1plus"
    assert builder.build(cpp_order(code)).failure == "compile_error"


def test_a_full_disk_is_our_fault(tmp_path):
    (tmp_path / "a.cpp").write_text("int x;")
    tools = find_toolchain(with_cuda=False)
    with pytest.raises(HarnessError, match="full"):
        BuildContext(BuildPool(1), 60).run(
            "host", [tools.cxx, "-S", "a.cpp", "-o", "/dev/full"], tmp_path, tools.env
        )


def test_a_cache_that_cannot_be_written_is_our_fault(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELSWEEP_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(HarnessError, match=str(tmp_path)):
        Builder(slots=1).build(order(""))


def test_a_build_that_ran_out_of_time_is_tried_afresh(builder):
    code = f"int f() {{ return missing_{unique()}; }}"
    builder.warm("cpp", None).join()
    assert builder.build(cpp_order(code, ["f"], build_timeout_s=0.001)).failure == "timeout"
    assert builder.build(cpp_order(code, ["f"])).failure == "compile_error"


def test_a_missing_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(HarnessError, match=r"nvcc was not found in CUDA_HOME.*cuda-toolkit"):
        find_toolchain(with_cuda=True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(HarnessError, match=r"apt install g\+\+"):
        Builder(slots=1).build(order(""))
