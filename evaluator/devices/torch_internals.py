"""torch's private names, each behind one wrapper. tests/evaluator/test_torch_internals.py pins them all.

Those of `cpp_extension` are replaced, not called, so they stay in build/importing/ and build/stock/.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

# For the runner's watch: a submission that replaces these can falsify its trace.
PROFILER_SWITCHES = (torch.autograd, ("_enable_profiler", "_disable_profiler"))


class OperatorWatch(TorchDispatchMode):
    """The base of every mode that watches torch's operators."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps the hook in a way that imports Dynamo, which takes seconds

    def entering(self, operator: Any, given: list[torch.Tensor], args: Any, kwargs: Any) -> Any:
        """Calls a custom operator, which arrives whole, so that the operators inside it are seen too."""
        if "c10d" in operator.namespace:  # a collective goes on in other threads, with these very tensors
            return operator(*args, **kwargs)
        key = torch.DispatchKey.CUDA if any(each.is_cuda for each in given) else torch.DispatchKey.CPU
        with self:
            return operator.redispatch(torch.DispatchKeySet(key), *args, **kwargs)


def uncompiled() -> AbstractContextManager[Any]:
    """What torch.compile generates calls no operators, and so cannot be watched."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def operator_watch_is_active() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def carrying_modes() -> Callable[[], AbstractContextManager[None]]:
    """torch keeps its modes for each thread. The result puts this thread's in force in another."""
    functions, operators = (
        torch.overrides._get_current_function_mode_stack(),
        _get_current_dispatch_mode_stack(),
    )

    @contextmanager
    def carried() -> Iterator[None]:
        with ExitStack() as stack:
            for function_mode in functions:
                torch.overrides._push_mode(function_mode)
                stack.callback(torch.overrides._pop_mode)
            for operator_mode in operators:
                torch._C._push_on_torch_dispatch_stack(operator_mode)
                stack.callback(torch._C._pop_torch_dispatch_stack, None)
            yield

    return carried


def process_groups_by_thread() -> None:
    """From now on, each thread has a torch.distributed of its own."""
    threaded = importlib.import_module("torch.testing._internal.distributed.multi_threaded_pg")
    vars(torch.distributed.distributed_c10d)["_world"] = threaded.ThreadLocalWorld()
    vars(torch._C._distributed_c10d)["_set_thread_isolation_mode"](True)


def pretend_to_be_rank_0(ranks: int) -> None:
    """For a process that only imports or compiles. Its collectives return at once, and move nothing."""
    if ranks > 1:
        fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
        torch.distributed.init_process_group("fake", store=fake.FakeStore(), rank=0, world_size=ranks)
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))


def wait_for_collective(boxed_work: Any) -> None:
    """From what an operator of c10d returns. NCCL gives no work for one that is on the current stream."""
    if work := torch.distributed.Work.unbox(boxed_work):
        work.wait()


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def ignoring_tensor_subclasses() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def write_count(tensor: torch.Tensor) -> int:
    """How often torch's in-place operators have changed it."""
    return tensor._version


def own_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own table, so that changing it changes the module."""
    return module._buffers


def is_persistent(model: torch.nn.Module, name: str) -> bool:
    """Whether a buffer is in its `state_dict`, which would run the model's own hooks."""
    owner, _, own_name = name.rpartition(".")
    return own_name not in model.get_submodule(owner)._non_persistent_buffers_set


def convert_weights(
    model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """What `Module.to` does, with a say over each parameter and buffer."""
    return model._apply(convert)


def spin_gpu(cycles: int) -> None:
    """Queues a kernel that waits. A trace calls it `spin_kernel`."""
    _cuda_sleep(cycles)


# Bound now, before a submission can replace it. A CPU-only build of torch has none.
_cuda_sleep: Any = getattr(torch._C, "_cuda_sleep", None)


def custom_allocator(allocate: int, free: int) -> Any:
    """For a `MemPool`, from the addresses of two C functions. The public way needs a library on disk."""
    return torch._C._cuda_customAllocator(allocate, free)


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def on_gpu_use(instead: Callable[[], None]) -> None:
    """From now on, whatever would start CUDA calls this."""
    vars(torch.cuda)["_lazy_init"] = instead


def import_compiler() -> None:
    """What a first torch.compile spends seconds on before it looks at the model."""
    for name in ("_dynamo", "_inductor.compile_fx", "_inductor.fx_passes.post_grad", "_inductor.scheduler"):
        importlib.import_module(f"torch.{name}")
    importlib.import_module("torch._inductor.codecache").torch_key()


def compiler_has_bytecode() -> bool:
    source = Path(torch.__file__).with_name("_inductor") / "compile_fx.py"
    return Path(importlib.util.cache_from_source(str(source))).exists()


def demangle(symbol: str) -> str:
    """As torch's profiler does it, so that all tools name a kernel alike."""
    return torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol


@contextmanager
def recording_events(**options: Any) -> Iterator[list[Any]]:
    """Fills the list as the block ends. The profiler's usual, higher layer imports for eight seconds."""
    session = profiler.profile(use_kineto=True, record_shapes=True, **options)
    events: list[Any] = []
    torch.autograd._prepare_profiler(session.config(), session.kineto_activities)
    torch.autograd._enable_profiler(session.config(), session.kineto_activities)
    try:
        yield events
    finally:
        events.extend(torch.autograd._disable_profiler().events())


def open_range(name: str) -> Callable[[], None]:
    """Starts a named range in the trace, and returns what ends it. The public way runs an operator."""
    handle = torch.autograd._record_function_with_args_enter(name)
    return lambda: torch.autograd._record_function_with_args_exit(handle)
