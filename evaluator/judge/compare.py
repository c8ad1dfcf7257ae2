"""Decides whether an output is the expected one, and says where it is not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from kernelsweep.evaluator.devices.device import POISON
from kernelsweep.evaluator.judge import fused_survey
from kernelsweep.evaluator.judge.rules import MOST_OF_SCALE, Bounds, Rules
from kernelsweep.evaluator.records.verdict import Cause
from kernelsweep.evaluator.transfer.chunks import (
    Index,
    count_not_finite,
    pieces,
    real,
    representable,
    same_bits,
)
from kernelsweep.evaluator.transfer.values import GRADIENT, Leaf, copy_of
from kernelsweep.problems.tensors import split_blocks, tensors_in

# A submission may be this many times as far from fp64 as the reference itself gets.
_NOISE_FACTOR = 4
# Where values span many magnitudes, that would cover all the small ones. So it may be so many times as far as
# the reference usually is only in this share of the elements, or not much more often than the reference.
_UNUSUAL, _RARE = 100, 0.05
# In fp8 or fp4, the least difference can round to the next value. More of those than this share are a bias.
_MOST_ROUNDED_APART = 0.25
# Of the elements that a call changes in a cache, a matched ratio excuses at least this share.
_EXCUSED_OF_AN_UPDATE = 0.1


@dataclass(frozen=True)
class Outputs:
    leaves: dict[str, Leaf]
    tensors: dict[str, torch.Tensor]

    def __or__(self, other: "Outputs") -> "Outputs":
        return Outputs(self.leaves | other.leaves, self.tensors | other.tensors)

    def copy(self) -> "Outputs":
        """An output may be a view of state that the next call changes."""
        return Outputs(self.leaves, {path: copy_of(tensor) for path, tensor in self.tensors.items()})


@dataclass
class Errors:
    """Over the floating elements that are finite on both sides."""

    count: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    sum_abs: float = 0.0
    sum_squares: float = 0.0
    expected_squares: float = 0.0

    def add(self, other: "Errors") -> None:
        self.count += other.count
        self.max_abs, self.max_rel = max(self.max_abs, other.max_abs), max(self.max_rel, other.max_rel)
        self.sum_abs += other.sum_abs
        self.sum_squares += other.sum_squares
        self.expected_squares += other.expected_squares

    @property
    def relative_rms(self) -> float:
        return math.sqrt(self.sum_squares / self.expected_squares) if self.expected_squares else 0.0


@dataclass
class Comparison:
    errors: Errors
    mismatch: str | None = None
    cause: Cause = "wrong values"
    source_correct: bool = True  # by KernelBench's rule, unless the problem's format has its own
    wrong_share: float = 0.0  # of the elements of the output that `mismatch` names
    missed_update: float = 0.0  # of the few elements that the call changes there, where that is the fault
    excused: str | None = None  # wrong elements that the problem's matched ratio lets pass


@dataclass
class _Wrong:
    """The elements of one output that are out of tolerance."""

    count: int = 0
    share: float = 0.0
    worst: float = -1.0
    where: tuple[int, ...] = ()
    excused: bool = False
    missed_update: float = 0.0


def compare(
    expected: Outputs,
    actual: Outputs,
    rules: Rules,
    exact: Callable[[], Outputs | None] = lambda: None,
    given: Sequence[object] = (),
) -> Comparison:
    """`exact` gives the reference's answer in fp64, and is asked only once something is out of tolerance.

    `given` are the call's inputs, as they were before it.
    """
    result = Comparison(Errors())
    if mismatch := structure_mismatch(expected.leaves, actual.leaves):
        return Comparison(
            result.errors, mismatch, "wrong shape or type", source_correct=False, wrong_share=1.0
        )
    for path, wanted in expected.tensors.items():
        got = actual.tensors[path].to(wanted.device)
        if same_bits(wanted, got):
            result.errors.count += wanted.numel() if wanted.is_floating_point() else 0
            continue
        # A weight's gradient is a sum over the batch, and can be of any size.
        tolerance = rules.tolerance(wanted.dtype)
        pair = _Pair(wanted, got, replace(tolerance, grows=True) if path.startswith(GRADIENT) else tolerance)
        errors, agrees, kernelbench = pair.survey()
        result.errors.add(errors)
        result.source_correct &= kernelbench
        if agrees or result.mismatch:
            continue
        wrong = pair.find_wrong(None, given) if pair.allows_some else None
        if wrong is None or not wrong.excused:
            arbiter = _arbiter(pair, errors, exact)
            wrong = pair.find_wrong(arbiter.tensors.get(path) if arbiter else None, given)
        if not wrong.excused:
            result.mismatch, result.wrong_share = pair.describe(path, wrong), wrong.share
            result.missed_update = wrong.missed_update
            result.cause = "NaN or infinity" if pair.loses_finite_values() else "wrong values"
        elif wrong.count:
            result.excused = pair.describe(path, wrong)
    return result


def _arbiter(pair: "_Pair", errors: Errors, exact: Callable[[], Outputs | None]) -> Outputs | None:
    try:
        return exact() if pair.may_be_noise(errors) else None
    except torch.OutOfMemoryError:
        if pair.far_off(errors):  # our lack of memory must not spare a plainly wrong answer its verdict
            return None
        raise


def structure_mismatch(expected: dict[str, Leaf], actual: dict[str, Leaf]) -> str | None:
    # Parts that hold no numbers we can read, such as a cache object, are not compared.
    unread = tuple(
        path for path, leaf in expected.items() if leaf.kind == "other" and leaf.description != "NoneType"
    )
    wanted, got = (
        {p: leaf for p, leaf in side.items() if not p.startswith(unread)} for side in (expected, actual)
    )
    if absent := [path for path in wanted if path.startswith(GRADIENT) and path not in got]:
        return f"{absent[0]} is missing: the submission has no parameter of that name or shape."
    if wanted.keys() != got.keys():
        return f"The reference returns {_listed(wanted)}, but the submission returned {_listed(got)}."
    for path, leaf in wanted.items():
        if leaf != got[path]:
            return f"{path} should be {_described(leaf)}, but is {_described(got[path])}."
    return None


def _listed(leaves: dict[str, Leaf]) -> str:
    return ", ".join(list(leaves)[:8])[:400] + (", ..." if len(leaves) > 8 else "") or "nothing"


def _described(leaf: Leaf) -> str:
    if leaf.kind == "tensor":
        return f"a {leaf.dtype} tensor of shape {leaf.shape} on {leaf.description}"
    return f"of type {leaf.description[:100]}"


class _Pair:
    """One expected tensor, and the one that came back."""

    def __init__(self, wanted: torch.Tensor, got: torch.Tensor, tolerance: Bounds) -> None:
        narrow = wanted.is_floating_point() and wanted.itemsize == 1
        self._steps = representable(wanted.dtype, wanted.device) if narrow else None
        self.allows_some = narrow or tolerance.matched_ratio < 1
        wanted, got = real(wanted), real(got)
        self._wanted, self._got, self._tolerance = wanted, got, tolerance
        self._floating = wanted.is_floating_point()
        self._dtype = torch.float64 if wanted.itemsize == 8 or not self._floating else torch.float32
        self._fused = fused_survey.suits(wanted, got)
        self._scale = self._mean_magnitude()
        self._atol = tolerance.absolute(self._scale, wanted.dtype) if self._floating else 0.0

    def survey(self) -> tuple[Errors, bool, bool]:
        """The errors, whether all is within our tolerance, and whether it is within KernelBench's."""
        errors, agrees, kernelbench = Errors(), True, True
        for index in pieces(self._wanted):
            found, within_ours, within_theirs = (self._survey_fused if self._fused else self._survey)(index)
            errors.add(found)
            agrees, kernelbench = agrees and within_ours, kernelbench and within_theirs
        return errors, agrees, kernelbench

    def _survey(self, index: Index) -> tuple[Errors, bool, bool]:
        wanted, got = self._wanted[index].to(self._dtype), self._got[index].to(self._dtype)
        loose = self._tolerance.kernelbench
        errors = self._errors(wanted, got) if self._floating else Errors()
        return errors, bool(self._close(index).all()), torch.allclose(wanted, got, atol=loose, rtol=loose)

    def _survey_fused(self, index: Index) -> tuple[Errors, bool, bool]:
        wanted = self._wanted[index]
        found = fused_survey.survey(wanted, self._got[index], self._tolerance, self._atol)
        sums = found.sum_abs, found.sum_squares, found.expected_squares
        errors = Errors(wanted.numel(), found.max_abs, found.max_rel, *sums)
        return errors, not found.beyond_ours, not found.beyond_kernelbench

    def may_be_noise(self, errors: Errors) -> bool:
        """An answer with nothing in common with the reference's is not worth a run in fp64."""
        return errors.relative_rms < 0.9 or self._wanted.itemsize < 4

    def loses_finite_values(self) -> bool:
        return sum(count_not_finite(self._got)) > sum(count_not_finite(self._wanted))

    def far_off(self, errors: Errors) -> bool:
        return (
            self.loses_finite_values() or not self._floating or errors.max_abs > MOST_OF_SCALE * self._scale
        )

    def find_wrong(self, exact: torch.Tensor | None, given: Sequence[object]) -> _Wrong:
        exact = real(exact) if exact is not None else None
        if exact is not None and exact.shape != self._wanted.shape:
            exact = None
        noise = self._allowance(exact) if exact is not None and self._floating else 0.0

        def beyond_tolerance(index: Index) -> torch.Tensor:
            bad = ~self._close(index)
            return bad if exact is None else bad & ~self._within(self._got[index], exact[index], noise)

        wrong = self._tally(beyond_tolerance)
        if self._steps is not None:
            far = self._tally(lambda index: beyond_tolerance(index) & ~self._one_step_apart(index))
            if wrong.share - far.share <= _MOST_ROUNDED_APART or wrong.count - far.count == 1:
                wrong = far
        # The gap is infinite where one side alone is NaN or infinite, and no ratio excuses that.
        cap = self._tolerance.error_cap
        bounded = wrong.worst < math.inf if cap is None else wrong.worst <= cap
        wrong.excused = bounded and wrong.share <= round(1 - self._tolerance.matched_ratio, 12)
        if wrong.excused and wrong.count:
            tensors = {id(x): x for x in (*tensors_in(given), *split_blocks(given)[1])}.values()
            alike = (x for x in tensors if (x.shape, x.dtype) == (self._wanted.shape, self._wanted.dtype))
            wrong.missed_update = max((self._missed_update(x, beyond_tolerance) for x in alike), default=0)
            wrong.excused = not wrong.missed_update
        return wrong

    def _missed_update(self, before: torch.Tensor, find: Callable[[Index], torch.Tensor]) -> float:
        """An output that is an input but for a few elements would meet a matched ratio without those."""
        changed = missed = 0
        for index in pieces(self._wanted):
            new = self._wanted[index].to(self._dtype) != before[index].to(self._wanted.device, self._dtype)
            bad = find(index) if self._steps is None else find(index) & ~self._one_step_apart(index)
            changed, missed = changed + int(new.sum()), missed + int((new & bad).sum())
        excused = max(1 - self._tolerance.matched_ratio, _EXCUSED_OF_AN_UPDATE)
        counts = 2 * changed < self._wanted.numel() and missed > max(excused * changed, 1)
        return missed / changed if counts else 0.0

    def _tally(self, find: Callable[[Index], torch.Tensor]) -> _Wrong:
        """The share leaves out what is zero on both sides, or zeros would pass for a sparse output."""
        wrong, counted = _Wrong(), 0
        for index in pieces(self._wanted):
            wanted, got, bad = self._wanted[index].double(), self._got[index].double(), find(index)
            counted += int(((wanted != 0) | (got != 0)).sum())
            if count := int(bad.sum()):
                wrong.count += count
                gaps = (wanted - got).abs().nan_to_num(math.inf, math.inf)
                gap, at = torch.where(bad, gaps, -1).flatten().max(0)
                if float(gap) > wrong.worst:
                    wrong.worst, wrong.where = float(gap), _position(index, bad.shape, int(at))
        wrong.share = wrong.count / max(counted, 1)
        return wrong

    def _close(self, index: Index) -> torch.Tensor:
        return self._within(self._got[index], self._wanted[index])

    def _within(self, got: torch.Tensor, target: torch.Tensor, noise: float = 0.0) -> torch.Tensor:
        if not self._floating:
            return got == target
        got, target, rtol = got.to(self._dtype), target.to(self._dtype), self._tolerance.rtol
        close = torch.isclose(got, target, rtol, self._atol + noise, equal_nan=True)
        cap = self._tolerance.error_cap
        return close if cap is None else close & ~((got - target).abs() > cap)

    def _one_step_apart(self, index: Index) -> torch.Tensor:
        assert self._steps is not None
        wanted, got = (side[index].float().contiguous() for side in (self._wanted, self._got))
        apart = torch.bucketize(wanted, self._steps) - torch.bucketize(got, self._steps)
        return (apart.abs() <= 1) & wanted.isfinite() & got.isfinite()

    def _allowance(self, exact: torch.Tensor) -> float:
        """Beyond the tolerance, for the distance from fp64."""
        worst, logs, least = 0.0, 0.0, max(self._atol, 1e-30)
        for index in pieces(exact):
            gaps = (self._wanted[index].double() - exact[index].double()).abs_().nan_to_num_(0, 0, 0)
            worst, logs = max(worst, float(gaps.max())), logs + float(gaps.clamp_min_(least).log_().sum())
        most = min(_NOISE_FACTOR * worst, MOST_OF_SCALE * self._scale)
        if (usual := _UNUSUAL * math.exp(logs / exact.numel())) >= most:
            return most
        own, theirs = (
            sum(int((~self._within(side[i], exact[i], usual)).sum()) for i in pieces(exact)) / exact.numel()
            for side in (self._wanted, self._got)
        )
        return usual if theirs > max(_RARE, _NOISE_FACTOR * own) else most

    def _mean_magnitude(self) -> float:
        """Of the elements that are not zero: in a sparse output, those set the size of rounding errors."""
        parts = [self._magnitude(self._wanted[index]) for index in pieces(self._wanted) if self._floating]
        return sum(total for total, _ in parts) / max(sum(count for _, count in parts), 1)

    def _magnitude(self, part: torch.Tensor) -> tuple[float, float]:
        if self._fused:
            found = fused_survey.survey(part, part, self._tolerance, 0.0)
            return found.magnitude, found.not_zero
        part = part.to(self._dtype).nan_to_num(0, 0, 0)
        return float(_norm(part, 1)), int(part.count_nonzero())

    def _errors(self, wanted: torch.Tensor, got: torch.Tensor) -> Errors:
        gap = (wanted - got).abs_().nan_to_num_(0, 0, 0)
        size = wanted.abs().nan_to_num_(0, 0, 0)
        totals = (gap.max(), _norm(gap, 1), _norm(gap, 2), _norm(size, 2))
        relative = (gap / size.clamp_min_(max(self._atol, 1e-30))).max()
        most, total, norm, expected, most_relative = torch.stack(
            [t.double() for t in (*totals, relative)]
        ).tolist()
        return Errors(gap.numel(), most, most_relative, total, norm * norm, expected * expected)

    def describe(self, path: str, wrong: _Wrong) -> str:
        where = wrong.where
        wanted, got = self._wanted[where].item(), self._got[where].item()
        head = f"{path} is wrong at {wrong.count:,} of {self._wanted.numel():,} elements."
        if wrong.missed_update:
            head += " They are among the few that the call changes, which must match too."
        elif (ratio := self._tolerance.matched_ratio) < 1:
            head += f" {100 * ratio:g}% of those that are not zero must match."
        head += f" The worst is at {list(where)}"
        if not self._floating:
            return f"{head}: expected {wanted}, got {got}. Integers must match exactly."
        if not (math.isfinite(wanted) and math.isfinite(got)):
            is_ours = bool((self._got[where].reshape(1).view(torch.uint8) == POISON).all())
            is_ours &= not (self._got.is_cpu and self._got.dtype == torch.bfloat16)  # so is torch's own there
            unwritten = " (memory that is never written holds this NaN)" if is_ours else ""
            return f"{head}: expected {wanted:.7g}, got {got:.7g}{unwritten}."
        allowed = self._atol + self._tolerance.rtol * abs(wanted)
        allowed = min(allowed, self._tolerance.error_cap or math.inf)
        gap = f"off by {abs(wanted - got):.3g} where {allowed:.3g} is allowed"
        return f"{head}: expected {wanted:.7g}, got {got:.7g}, {gap}."


def _norm(values: torch.Tensor, order: int) -> torch.Tensor:
    return torch.linalg.vector_norm(values, order, dtype=torch.float64)


def _position(index: Index, shape: torch.Size, flat: int) -> tuple[int, ...]:
    position = []
    for part, size in zip(reversed(index), reversed(shape), strict=True):
        flat, inner = divmod(flat, size)
        position.append(part.start + inner)
    return tuple(reversed(position))
