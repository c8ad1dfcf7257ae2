"""Runs a problem's source and draws its inputs. Only judges and runners import this."""

import contextlib
import linecache
import random
import sys
import types
import weakref
from typing import Any

import numpy as np
import torch

from kernelsweep.problems import distributed_collectives, popcorn
from kernelsweep.problems.adapting import Adapted, run_source
from kernelsweep.problems.failures import FILE_PREFIX, MalformedProblem, explain_failure
from kernelsweep.problems.popcorn.shapes import trial
from kernelsweep.problems.record import Problem
from kernelsweep.problems.reseeding import Reseeding
from kernelsweep.problems.tensors import map_blocks, shapes_in

__all__ = ["LoadedProblem", "explain_failure", "load_problem", "seed_everything"]

# Constants that a problem draws as it is imported must be the same in every process.
_IMPORT_SEED = 42
_DRAWS_APART = 1_000_003  # so that a problem's seeds 0, 1, 2 do not meet again in the next draw


class LoadedProblem:
    def __init__(self, adapted: Adapted) -> None:
        self.adapted, namespace = adapted, adapted.definitions
        if missing := [name for name in ("Model", "get_inputs") if not callable(namespace.get(name))]:
            raise MalformedProblem(
                f"The file does not define {' or '.join(missing)}. "
                "A problem defines Model, get_inputs() and get_init_inputs()."
            )
        self.namespace = namespace
        self.model_class = namespace["Model"]
        self.replaced_seeds: set[int] = set()  # that `get_inputs` set in the last draws, and we added ours to
        self._reseeds: bool | None = None  # unknown until it has set one

    def init_inputs(self, seed: int) -> list[Any]:
        seed_everything(seed)
        return self.arguments("get_init_inputs") if "get_init_inputs" in self.namespace else []

    def draw_inputs(self, seed: int, device: torch.device, shape_seed: int | None = None) -> list[Any]:
        """Values come from `seed`; popcorn_pri's sizes come from `shape_seed`, or else from `seed` too."""
        (inputs,) = self.draw_many(1, seed, device, seed if shape_seed is None else shape_seed)
        return map_blocks(lambda block: block.detach().to(device), inputs)

    def draw_many(self, count: int, seed: int, device: torch.device, shape_seed: int) -> list[list[Any]]:
        """One draw after another. Their tensors are left where the problem made them."""
        try:
            draws = self._draw(count, seed, shape_seed, device)
        except Exception as error:
            if device.type == "cpu" or isinstance(error, torch.OutOfMemoryError):
                raise
            # A get_inputs that uses NumPy, a CPU generator or a CPU constant runs only on the CPU.
            draws = self._draw(count, seed, shape_seed, torch.device("cpu"))
        distributed_collectives.use_device(device)
        return draws

    def _draw(self, count: int, seed: int, shape_seed: int, device: torch.device) -> list[list[Any]]:
        draws, own_seeds = self._reseeded(count, seed, shape_seed, device, self._reseeds is not False)
        if own_seeds and self._reseeds is None:
            # A seed that decides a size, such as a graph's edges, is part of the problem and stays.
            del draws
            own, moved = (shapes_in(self._reseeded(1, 1, 0, device, moves)[0]) for moves in (False, True))
            self._reseeds = own == moved
            return self._draw(count, seed, shape_seed, device)
        self.replaced_seeds = own_seeds if self._reseeds else set()
        return draws

    def _reseeded(
        self, count: int, seed: int, shape_seed: int, device: torch.device, moves: bool
    ) -> tuple[list[list[Any]], set[int]]:
        seed_everything(seed)
        distributed_collectives.use_device(device)
        draws, reseeding = [], Reseeding(device)
        with device, reseeding.everywhere() if moves else contextlib.nullcontext():
            for number in range(count):
                reseeding.offset = seed + number * _DRAWS_APART
                with trial(shape_seed):
                    draws.append(self.arguments("get_inputs"))
        return draws, reseeding.own_seeds

    def arguments(self, function: str) -> list[Any]:
        values = self.namespace[function]()
        if isinstance(values, torch.Tensor):
            return [values]
        if values is None and function == "get_init_inputs":
            return []
        if not isinstance(values, list | tuple):
            raise MalformedProblem(
                f"{function}() must return a list of arguments, not {type(values).__name__}."
            )
        return list(values)


def load_problem(problem: Problem) -> LoadedProblem:
    # A registered module with cached lines, because dataclasses, inspect and TorchScript look for both.
    module = types.ModuleType(f"{FILE_PREFIX}{problem.digest[:16]}")
    filename = module.__file__ = f"{module.__name__}.py"
    lines = [f"{line}\n" for line in problem.source.split("\n")]
    linecache.cache[filename] = (len(problem.source), None, lines, filename)
    vars(module)["popcorn_pri"] = popcorn
    sys.modules[module.__name__] = module
    if "kernelbench" in problem.source:
        distributed_collectives.install()
    seed_everything(_IMPORT_SEED)
    try:
        loaded = LoadedProblem(run_source(problem, module))
    except BaseException as error:
        _forget(module)
        if isinstance(error, SystemExit):
            raise MalformedProblem(f"The file exits as it is imported ({error.code!r}).") from error
        raise
    weakref.finalize(loaded, _forget, module)
    return loaded


def seed_everything(seed: int) -> None:
    # torch.manual_seed also visits every other kind of accelerator, which costs a millisecond.
    torch.default_generator.manual_seed(seed)
    if torch.version.cuda:
        torch.cuda.manual_seed_all(seed)  # deferred until there is a context
    random.seed(seed)
    np.random.seed(seed % (1 << 32))


def _forget(module: types.ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        del sys.modules[module.__name__]
