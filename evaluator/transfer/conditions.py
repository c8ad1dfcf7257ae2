"""The conditions that a model is built and called under, the same in the judge and in a runner."""

from collections.abc import Callable
from typing import Any

import torch

from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.torch_internals import convert_weights
from kernelsweep.problems.loader import LoadedProblem, seed_everything
from kernelsweep.problems.tensors import map_leaves

WEIGHT_SEED = 42  # KernelBench's, so that submissions written for it get the weights they expect


def apply_settings(settings: EvalSettings) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(settings.cpu_threads)
    torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = settings.tf32


def dtype_of(settings: EvalSettings) -> torch.dtype:
    return getattr(torch, settings.precision_spec.dtype)


def takes_precision(tensor: torch.Tensor) -> bool:
    """Integers, booleans, complex numbers and 8-bit floats stay as they are."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def cast(values: Any, device: torch.device, dtype: torch.dtype) -> Any:
    return map_leaves(lambda tensor: tensor.to(device, dtype if takes_precision(tensor) else None), values)


def cast_model(model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    return convert_weights(model, lambda tensor: cast(tensor, device, dtype))


def construct(
    model_class: Callable[..., Any], problem: LoadedProblem, settings: EvalSettings
) -> torch.nn.Module:
    """As in KernelBench: made on the CPU under one seed, then moved, and left in training mode."""
    device, dtype = torch.device(settings.device_type), dtype_of(settings)
    arguments = cast(problem.init_inputs(WEIGHT_SEED), device, dtype)
    seed_everything(WEIGHT_SEED)
    model = model_class(*arguments)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{type(model).__name__} must be a subclass of torch.nn.Module")
    return cast_model(model, device, dtype)


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = (*model.named_parameters(), *model.named_buffers())
    return {
        name: tensor.detach()
        for name, tensor in named
        if not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    }
