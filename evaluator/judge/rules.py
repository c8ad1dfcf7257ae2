"""What an output is held to, and what a submission may not use: the settings' and the problem's own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelsweep.evaluator.judge.forbidden import check_names, names_an_operator
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.evaluator.records.settings import PRECISIONS, EvalSettings
from kernelsweep.problems.record import Problem

RULES_NAME = "KERNELSWEEP_RULES"
# No allowance of any kind passes this share of the output's mean magnitude.
MOST_OF_SCALE = 0.25

_Bound = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Stated(BaseModel):
    """The dictionary that a problem's file can define."""

    model_config = ConfigDict(extra="forbid")

    atol: _Bound | None = None
    rtol: _Bound | None = None
    matched_ratio: float = Field(default=1.0, gt=0, le=1)
    error_cap: _Bound | None = None
    forbidden: list[str] = []


@dataclass(frozen=True)
class Bounds:
    atol: float
    rtol: float
    kernelbench: float
    matched_ratio: float = 1.0
    error_cap: float | None = None
    grows: bool = False  # on inputs that we rescaled, atol follows the output up as well as down

    def absolute(self, scale: float, dtype: torch.dtype) -> float:
        if scale == 0:
            return self.atol
        share = min(max(0.01, 10 * self.rtol), MOST_OF_SCALE)
        bounded = min(self.atol * (max(scale, 1) if self.grows else 1), share * scale)
        # Below the smallest normal number a type has only a fixed step.
        step = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        return max(bounded, min(2 * step, self.atol, scale / 2))

    def describe(self) -> str:
        share = f", for {100 * self.matched_ratio:g}% of the elements" if self.matched_ratio < 1 else ""
        cap = "" if self.error_cap is None else f", and no error above {self.error_cap:g}"
        return f"atol={self.atol:g}, rtol={self.rtol:g}{share}{cap}"


@dataclass(frozen=True)
class Rules:
    settings: EvalSettings
    problem: Problem | None = None
    stated: _Stated = field(default_factory=_Stated)
    grows: bool = False

    @classmethod
    def read(cls, settings: EvalSettings, problem: Problem, namespace: Mapping[str, Any]) -> Self:
        try:
            rules = cls(settings, problem, _Stated.model_validate(namespace.get(RULES_NAME, {})))
        except ValidationError as invalid:
            error, keys = invalid.errors()[0], ", ".join(_Stated.model_fields)
            place = "".join(f"[{part!r}]" for part in error["loc"])
            raise BadProblem(f"{RULES_NAME}{place}: {error['msg']}. It is a dict of {keys}.") from None
        check_names(rules.forbidden)
        return rules

    @property
    def forbidden(self) -> list[str]:
        """A format's own list is text that its harness searches for, of which some names an operator."""
        texts = self.problem.forbidden if self.problem else ()
        return list(
            dict.fromkeys(
                [*self.stated.forbidden, *filter(names_an_operator, texts), *self.settings.forbidden]
            )
        )

    def tolerance(self, dtype: torch.dtype) -> Bounds:
        """The settings' bounds come first, then the problem's own, then KernelBench's."""
        precision = self.settings.precision_spec
        narrow = dtype.is_floating_point and dtype.itemsize <= (1 if precision.dtype else 2)
        default = PRECISIONS["bf16"].tolerance if narrow else precision.tolerance
        workload = self.problem.workload if self.problem else None
        own = (workload.tolerance(str(dtype)) if workload else None) or self.stated
        atol, rtol = (
            next(bound for bound in bounds if bound is not None)
            for bounds in ((self.settings.atol, own.atol, default), (self.settings.rtol, own.rtol, default))
        )
        return Bounds(atol, rtol, default, own.matched_ratio, own.error_cap, self.grows)

    @property
    def expects_fp32(self) -> bool:
        """A problem that states looser bounds for fp32 allows arithmetic in fewer bits."""
        own, usual = self.tolerance(torch.float32), Rules(self.settings).tolerance(torch.float32)
        return own.atol <= usual.atol and own.rtol <= usual.rtol and own.matched_ratio == 1

    def is_usual(self, dtype: torch.dtype) -> bool:
        """Whether the settings alone tell its tolerance."""
        return self.tolerance(dtype) == Rules(self.settings).tolerance(torch.float32)
