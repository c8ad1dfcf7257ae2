"""Makes the model that a runner calls."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelsweep.evaluator.build.intercept import import_submission
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.trace import expose_calls
from kernelsweep.evaluator.transfer.conditions import construct, weights_of
from kernelsweep.problems import single_rank
from kernelsweep.problems.loader import LoadedProblem


def load_model(
    problem: LoadedProblem,
    source: str | None,
    settings: EvalSettings,
    device: torch.device,
    on_missing: Callable[[dict[str, Any]], Any],
) -> torch.nn.Module:
    """With no source, the reference. A submission's extensions must be staged in the working folder."""
    single_rank.use_device(device)
    if source is None:
        return construct(problem.model_class, problem, settings, device)
    on_loaded = expose_calls if device.type == "cpu" else None
    module = import_submission(source, problem.namespace, Path.cwd(), on_missing, on_loaded)
    return construct(module.ModelNew, problem, settings, device)


def adopt_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> int:
    """Copies those that match by name and shape, and counts the ones that the seed had not made equal."""
    changed = 0
    for name, own in weights_of(model).items():
        given = weights.get(name)
        if given is not None and given.shape == own.shape and not torch.equal(own, given.to(own.dtype)):
            own.copy_(given)
            changed += 1
    return changed
