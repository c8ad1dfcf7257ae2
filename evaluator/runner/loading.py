"""Makes the model that a runner calls."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.causes import crash_cause
from kernelsweep.evaluator.build.importing.intercept import describe_exception, import_submission
from kernelsweep.evaluator.build.jit_cache import jit_folder
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.trace import expose_calls
from kernelsweep.evaluator.transfer.conditions import weights_of
from kernelsweep.evaluator.transfer.messages import Raised
from kernelsweep.evaluator.transfer.values import storable
from kernelsweep.problems import single_rank
from kernelsweep.problems.loader import LoadedProblem


def load_model_class(
    problem: LoadedProblem,
    source: str | None,
    settings: EvalSettings,
    arch: str | None,
    on_missing: Callable[[dict[str, Any]], Any],
) -> Callable[..., Any]:
    """With no source, the reference's. A submission's extensions must be staged in the working folder."""
    single_rank.use_device(torch.device(settings.device_type))
    if source is None:
        return problem.model_class
    BACKENDS[settings.backend].prepare(jit_folder(Path.cwd()), arch)
    on_loaded = None if settings.device_kind.is_gpu else expose_calls
    module = import_submission(source, problem.adapted.inherited, Path.cwd(), on_missing, on_loaded)
    return problem.adapted.submitted_class(module)


def describe_raised(error: BaseException, settings: EvalSettings | None) -> Raised:
    compiler_said = BACKENDS[settings.backend].compile_error(error) if settings else None
    text = describe_exception(error, compiler_said)
    if compiler_said is not None:
        return Raised(status="compile_error", cause="raised an exception", text=text)
    device_full = isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of memory" in text
    return Raised(status="crashed", cause=crash_cause(error), text=text, device_full=device_full)


def adopt_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> int:
    """Copies those that match by name and shape, and counts the ones that the seed had not made equal."""
    changed = 0
    for name, own in weights_of(model).items():
        given = weights.get(name)
        if given is None or given.shape != own.shape:
            continue
        own, given = storable(own), storable(given)
        if not torch.equal(own, given.to(own.dtype)):
            own.copy_(given)
            changed += 1
    return changed
