"""Compares an answer with the nearest one that the reference could as well have given."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelsweep.evaluator.judge.answers import rounding, scatters, signs, ties
from kernelsweep.evaluator.judge.answers.watch import Chooser, OperatorCall, Rerun
from kernelsweep.evaluator.judge.compare import Comparison, Outputs, compare
from kernelsweep.evaluator.judge.reference import Reference, Trial
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.transfer.conditions import takes_precision

CHOICES = "other choices"  # the name under which these runs are barred, if one kills a judge

_TIES = "breaks ties in another order"
_ROUNDING = "rounds a value on a boundary the other way"
_SCATTER = "lets another value win a place that is written twice"
_SIGNS = "gives the vectors of a decomposition other signs"
_MADE_BY: dict[str, Callable[[OperatorCall], object]] = {
    _TIES: ties.may_select,
    _ROUNDING: rounding.rounds,
    _SCATTER: scatters.scatters,
    _SIGNS: signs.decomposes,
}


class _Survey(Chooser):
    def __init__(self) -> None:
        super().__init__()
        self.found: set[str] = set()

    def choose(self, call: OperatorCall) -> Any:
        self.found.update(kind for kind, is_made in _MADE_BY.items() if is_made(call))
        return call.run()


class RightAnswers:
    """Those to one trial. Nothing is run until an answer is out of tolerance."""

    def __init__(self, reference: Reference, trial: Trial, rules: Rules, barred: bool = False) -> None:
        self._reference, self._rules, self._barred = reference, rules, barred
        self._trial = dataclasses.replace(trial, transform=CHOICES)

    def compare(self, expected: Outputs, actual: Outputs, exact: Callable[[], Outputs | None]) -> Comparison:
        given = self._trial.inputs
        if self._barred or self._reference.traits.stateful:
            return compare(expected, actual, self._rules, exact, given)

        @functools.cache
        def both_precisions() -> tuple[Outputs | None, Outputs | None]:
            return self._pinned() if self._kinds() - {_TIES} else (expected, exact())

        def against(answer: Outputs) -> Comparison:
            return compare(answer, actual, self._rules, lambda: _exact_for(answer, *both_precisions()), given)

        result = first = against(expected)
        if first.mismatch and first.cause != "wrong shape or type":
            for nearer in self._ever_nearer(expected, actual):
                if not (result := against(nearer)).mismatch:
                    break
        return dataclasses.replace(result, source_correct=first.source_correct)

    def others(self) -> Iterator[tuple[str, Outputs]]:
        """For each kind of choice, what a kernel does that makes it at random, and its answer."""
        makers = {
            _TIES: ties.at_random,
            _ROUNDING: lambda: rounding.at_random(self._rules),
            _SCATTER: scatters.at_random,
            _SIGNS: signs.at_random,
        }
        for kind in [] if self._barred else sorted(self._kinds()):
            self._reference.rewind()
            if answer := self._rerun(makers[kind]()):
                yield kind, answer.copy()

    def with_hidden_ties_at_random(self) -> Outputs | None:
        if self._barred or self._reference.traits.stateful or _TIES not in self._kinds():
            return None
        return self._rerun(ties.at_random()) if ties.hides_its_choices(self._rerun) else None

    def _kinds(self) -> set[str]:
        if self._reference.choices is None:
            self._rerun(survey := _Survey())
            self._reference.choices = survey.found
        return self._reference.choices

    def _rerun(self, *watches: Any) -> Outputs | None:
        return self._reference.attempt(self._trial, _all(watches))

    def _pinned(self) -> tuple[Outputs | None, Outputs | None]:
        """The reference's answer, and the one in fp64 that makes the same choices."""
        pins = rounding.Pin(self._rules), scatters.pin(), signs.Pin()
        plain = self._rerun(*pins)
        plain = plain and plain.copy()
        for pin in pins:
            pin.replay()
        with _all(pins):
            return plain, self._reference.exact(self._trial)

    def _ever_nearer(self, expected: Outputs, actual: Outputs) -> Iterator[Outputs]:
        """Signs and ties settle a whole answer. Scatters and roundings then move single elements of it."""
        kinds, rules = self._kinds(), self._rules
        rerun: Rerun = self._rerun
        plain = best = expected
        if _SIGNS in kinds:
            signer = signs.signed_alike(rerun, expected, actual)
            rerun = lambda *watches: self._rerun(signer(), *watches)  # noqa: E731
            if (signed := rerun()) and signed.leaves == expected.leaves:
                plain = best = signed
                yield best
        for alike in ties.with_ties_broken_alike(rerun, actual, rules) if _TIES in kinds else ():
            yield alike
            best = alike if alike.leaves == expected.leaves else best
        if _SCATTER in kinds:
            for best in scatters.won_alike(rerun, plain, best, actual):  # noqa: B020
                yield best
        if _ROUNDING in kinds:
            yield rounding.rounded_alike(rerun, plain, best, actual, rules)


@contextlib.contextmanager
def _all(watches: tuple[Any, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch)
        yield


def _exact_for(answer: Outputs, plain: Outputs | None, exact: Outputs | None) -> Outputs | None:
    """`exact`, moved as `answer` is from `plain`. Else another choice would count as the reference's error,
    and widen the tolerance of every element."""
    if plain is None or exact is None or answer is plain:
        return exact if plain else None
    tensors = dict(exact.tensors)
    for path, wide in exact.tensors.items():
        own, other = plain.tensors.get(path), answer.tensors.get(path)
        if own is None or other is None or not wide.shape == own.shape == other.shape:
            del tensors[path]
        elif takes_precision(own) or own.is_complex():
            move = other.to(wide.dtype) - own.to(wide.dtype)
            tensors[path] = wide + torch.where(move.isfinite(), move, 0)
    return Outputs(exact.leaves, tensors)
