"""Fails, and names it, when a private name of torch's that the evaluator relies on has moved."""

import functools
import subprocess
import sys

import pytest
import torch
import torch.utils.cpp_extension

from kernelsweep.evaluator.devices import torch_internals

NAMES = [
    *("_C._len_torch_dispatch_stack", "_C.DisableTorchFunction", "_C._demangle", "cuda._lazy_init"),
    *("Tensor._version", "nn.Module._apply", "ops.aten.add.Tensor._schema"),
    *(f"overrides._{name}" for name in ("get_current_function_mode_stack", "push_mode", "pop_mode")),
    *("_C._push_on_torch_dispatch_stack", "_C._pop_torch_dispatch_stack"),
    *("distributed.distributed_c10d._world", "_C._distributed_c10d._set_thread_isolation_mode"),
    *("utils._pytree.tree_leaves", "utils._pytree.tree_map_only"),
    "utils._python_dispatch.TorchDispatchMode._should_skip_dynamo",
    *(f"autograd._{verb}_profiler" for verb in ("prepare", "enable", "disable")),
    *(f"autograd._record_function_with_args_{end}" for end in ("enter", "exit")),
    *(
        f"utils.cpp_extension.{name}"
        for name in (
            *("_jit_compile", "_write_ninja_file", "_run_ninja_build", "_import_module_from_library"),
            "_check_and_build_extension_h_precompiler_headers",
        )
    ),
    *(
        f"_C._cuda_{name}"
        for name in ("sleep", "customAllocator", "clearCublasWorkspaces")
        if torch.version.cuda
    ),
]


@pytest.mark.parametrize("name", NAMES)
def test_torch_still_has(name):
    assert functools.reduce(getattr, name.split("."), torch) is not None


def test_torchs_compiler_still_has_what_a_meta_run_replaces():
    script = """
from kernelsweep.evaluator.devices.torch_internals import import_compiler
import_compiler()
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
CachingAutotuner._make_launchers, CachingAutotuner._dynamic_scale_rblock
fake_tensor.init_gpu_context, fake_tensor.FakeTensorMode.avoid_device_init
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_runner_need_not_start_programs_to_find_tritons_cache():
    pytest.importorskip("triton")
    script = """
import kernelsweep.evaluator.runner.preload, subprocess
from triton.backends.nvidia.compiler import get_ptxas
from triton.runtime.build import platform_key
subprocess.Popen = lambda *args, **kwargs: exit(f"started {args}")
platform_key(), get_ptxas(90)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_modules_buffers_can_be_replaced_through_its_table():
    module, other = torch.nn.BatchNorm1d(2), torch.ones(2)
    torch_internals.own_buffers(module)["running_mean"] = other
    assert module.running_mean is other


def test_watching_operators_does_not_import_dynamo():
    script = """
import sys, torch
from kernelsweep.evaluator.audit.operator_count import OperatorCount
with OperatorCount().counting():
    torch.ones(2) + 1
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
