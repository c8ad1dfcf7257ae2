"""Makes the model that a runner calls."""

import re
import symtable
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelsweep.evaluator.backends.backend import BACKENDS
from kernelsweep.evaluator.build.causes import DEVICE_FULL, crash_cause
from kernelsweep.evaluator.build.importing.intercept import describe_exception, import_submission
from kernelsweep.evaluator.build.jit_cache import jit_folder
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.trace import expose_calls
from kernelsweep.evaluator.runner.weights import WeightWatch
from kernelsweep.evaluator.transfer.backward import Shapes
from kernelsweep.evaluator.transfer.conditions import construct, place
from kernelsweep.evaluator.transfer.constant_weights import Altering
from kernelsweep.evaluator.transfer.messages import Raised, WeightRules
from kernelsweep.problems.loader import LoadedProblem

_IMPORTS_THE_REFERENCE = re.compile(r"\b(from|import)\s+reference\b")


class Submission:
    """Its module, which serves every workload. Its extensions must be staged in the working folder."""

    def __init__(
        self,
        source: str,
        settings: EvalSettings,
        arch: str | None,
        on_missing: Callable[[dict[str, Any]], Any],
    ) -> None:
        self._source, self._on_missing = source, on_missing
        self._on_loaded = None if settings.device_kind.is_gpu else expose_calls
        self._module: ModuleType | None = None
        self._inherited: dict[str, Any] = {}
        BACKENDS[settings.backend].prepare(jit_folder(Path.cwd()), arch)

    def model_class(self, problem: LoadedProblem) -> Callable[..., Any]:
        inherited = problem.adapted.inherited
        if self._module is None or self._depends_on_workload(inherited):
            self._module = import_submission(
                self._source, inherited, Path.cwd(), self._on_missing, self._on_loaded
            )
            self._inherited = dict(inherited)
        return problem.adapted.submitted_class(self._module)

    def _depends_on_workload(self, inherited: Mapping[str, Any]) -> bool:
        """Whether it uses a name of the problem's, such as a size, that now stands for something else."""
        top = symtable.symtable(self._source, "submission", "exec")
        own = {each.get_name() for each in top.get_symbols() if each.is_assigned() or each.is_imported()}
        borrowed = (set(_global_names(top)) - own) & inherited.keys()
        changed = any(not _is_same(inherited[name], self._inherited.get(name)) for name in borrowed)
        return changed or bool(_IMPORTS_THE_REFERENCE.search(self._source))


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced())
    for inner in scope.get_children():
        yield from _global_names(inner)


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) in (int, float, str) and type(one) is type(other) and one == other)


@dataclass
class LoadedModel:
    """A submission's model, or the reference's, at one workload."""

    problem: LoadedProblem
    model_class: Callable[..., Any]
    settings: EvalSettings
    known_names: list[str] | None  # of the reference's weights
    trained: Shapes
    cached_weights: AbstractContextManager[Any]
    weight_rules: WeightRules

    def build(self) -> int:
        """Counts the buffers that were spared the cast to the precision, since the reference lacks them."""
        return self._use(self._construct())

    def build_altered(self, altering: Altering) -> list[str]:
        """A new model. Returns the names of the weights that were altered."""
        del self.model, self.forward, self.weights
        model, names = altering.construct(self._construct)
        self._use(model)
        return names

    def use_compiler(self, wanted: bool) -> None:
        self._compiles = wanted
        self.forward = self.forward_of(self.model)

    def forward_of(self, model: torch.nn.Module) -> Callable[..., Any]:
        return torch.compile(model) if self._compiles else model

    def _construct(self) -> torch.nn.Module:
        with self.cached_weights:
            return construct(self.model_class, self.problem, self.settings)

    def _use(self, model: torch.nn.Module) -> int:
        self.model, self.weights = model, WeightWatch(model, self.weight_rules)
        self.use_compiler(False)
        return place(model, self.settings, self.known_names)


def describe_raised(error: BaseException, settings: EvalSettings | None) -> Raised:
    compiler_said = BACKENDS[settings.backend].compile_error(error) if settings else None
    text = describe_exception(error, compiler_said)
    if compiler_said is not None:
        return Raised(status="compile_error", cause="raised an exception", text=text)
    device_full = isinstance(error, torch.OutOfMemoryError) or bool(DEVICE_FULL.search(text))
    return Raised(status="crashed", cause=crash_cause(error), text=text, device_full=device_full)
