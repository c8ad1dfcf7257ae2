"""A problem's model on the device: it draws inputs and gives the expected answers."""

import copy
import functools
import itertools
import pickle
import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kernelsweep.evaluator.build.meta_run.weights import caching_weights
from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.devices.torch_internals import write_count
from kernelsweep.evaluator.judge.compare import Outputs, compare, structure_mismatch
from kernelsweep.evaluator.judge.model_state import ModelState
from kernelsweep.evaluator.judge.ranks.problem import load_ranks
from kernelsweep.evaluator.judge.rules import Rules
from kernelsweep.evaluator.judge.supervision import CHECKING_AN_ANSWER, Supervision
from kernelsweep.evaluator.records.base import BadProblem
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.transfer.backward import Backward, GradientLayout, trained_shapes
from kernelsweep.evaluator.transfer.chunks import checksum, count_not_finite, largest
from kernelsweep.evaluator.transfer.conditions import (
    cast,
    cast_model,
    construct,
    dtype_of,
    place,
    weights_of,
)
from kernelsweep.evaluator.transfer.constant_weights import Constant, constant_weights, starting_values
from kernelsweep.evaluator.transfer.messages import WeightRules
from kernelsweep.evaluator.transfer.values import BUFFER, INPUT, Parts, copy_of, split_output, storable
from kernelsweep.problems import distributed_collectives
from kernelsweep.problems.adapting import Checker
from kernelsweep.problems.loader import explain_failure, load_problem, seed_everything
from kernelsweep.problems.record import Problem
from kernelsweep.problems.tensors import map_blocks, split_blocks, tensors_in

TIMED_SHAPE_SEED = 0
_LONGEST_COMPLAINT = 2000
_MAY_DOWNLOAD = re.compile(r"pretrained|hub|from_url")
_DOWNLOAD_ALLOWANCE = 10  # times `timeout_s`
_KEYS = itertools.count()
_COUNTER = "num_batches_tracked"  # where it matters, it shows in the running statistics


# Is given a pass's name, the function that makes it, and the model's arguments.
RunPass = Callable[[str, Callable[[], Any], list[Any]], Any]


def _plainly(name: str, function: Callable[[], Any], arguments: list[Any]) -> Any:
    return function()


class ReferenceTooLarge(BadProblem):
    """It ran out of memory with nothing of a submission's on the device."""


class ContextLost(BadProblem):
    """It left the judge's CUDA context unusable, as a device-side assertion does."""

    def __init__(self, message: str, transform: str | None) -> None:
        super().__init__(message)
        self.transform = transform


@dataclass(frozen=True)
class Trial:
    """What one call is given."""

    inputs: list[Any]
    seed: int | None  # of the random state that both sides start from. None goes on from the call before
    transform: str | None = None  # how we have altered the problem's inputs
    gradients: Mapping[str, torch.Tensor] | None = (
        None  # for the outputs, by path. Else they come from the seed
    )
    gradient_layout: GradientLayout = "contiguous"
    with_buffers: bool = True  # which a batch's calls cannot show, since each overwrites the last one's

    def checksums(self) -> list[int]:
        return [checksum(tensor) for tensor in tensors_in(self.inputs)]


@dataclass(frozen=True)
class Traits:
    mutated: frozenset[int]  # positions among the input tensors
    written: tuple[int, ...]  # those that are compared: one for each block that is not itself returned
    weight_rules: WeightRules
    # The same call twice gives two answers, so it must see every call that the submission sees.
    stateful: bool
    draws_random: bool  # its answer depends on the seed
    fp32_only: bool  # every floating input, weight and output is fp32
    noisy: bool  # it gives two answers even from the same state
    call_s: float
    input_bytes: int
    output_sizes: list[int]
    largest_output: float
    not_finite: Mapping[str, tuple[int, int]]  # for each output, as `count_not_finite` has it
    peak_bytes: int

    @property
    def changed_buffers(self) -> list[str]:
        return list(self.weight_rules.changing)


class Reference:
    def __init__(
        self, problem: Problem, settings: EvalSettings, device: Device, supervision: Supervision
    ) -> None:
        self.problem, self.settings, self.device = problem, settings, device
        self.key = next(_KEYS)  # under which a runner holds the model that matches this one
        self.dtype, self.ranks = dtype_of(settings), settings.ranks_for(problem)
        if self.ranks > 1 and settings.with_backward:
            raise BadProblem("With several ranks, `passes` cannot hold backward. Call it inside `forward`.")
        self._supervision = supervision
        distributed_collectives.use_device(device.torch_device)
        allowance = _DOWNLOAD_ALLOWANCE if _MAY_DOWNLOAD.search(problem.source) else 1
        with self.guard("it was loading", allowance), _alone():
            self.loaded = load_problem(problem) if self.ranks == 1 else load_ranks(problem, self.ranks)
            self._construct()
        self.rules = Rules.read(settings, problem, self.loaded.namespace)
        self.choices: set[str] | None = None  # the kinds that its operators leave open, once a call has shown
        self._starts: dict[str, torch.Tensor] = {}  # of the buffers that calls update and no output reads

    def _construct(self, updated: Collection[str] = ()) -> None:
        """`updated` are the parameters that its calls change. Only those are copied, to be rewound to."""
        with caching_weights():
            self.model = construct(self.loaded.model_class, self.loaded, self.settings)
        # Before any cast. Those of the inputs are added as they are drawn.
        self.own_dtypes = {weight.dtype for weight in weights_of(self.model).values()}
        place(self.model, self.settings)
        self._initial, self._updated_parameters = ModelState(self.model, updated), updated

    @contextmanager
    def guard(self, what: str, allowance: float = 1, transform: str | None = None) -> Iterator[None]:
        """Around the problem's own code: what goes wrong inside is the problem's fault, bar our memory."""
        with self._supervision.phase(what, self.settings.timeout_s * allowance, transform):
            try:
                yield
                self.device.synchronize()
            except (torch.OutOfMemoryError, BadProblem):
                raise
            except (Exception, SystemExit) as error:
                message = f"The reference failed while {what}: {explain_failure(error)}"
                if not self.device.works():
                    raise ContextLost(message, transform) from error
                raise BadProblem(message) from error

    @functools.cached_property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in weights_of(self.model).values())

    @functools.cached_property
    def constants(self) -> dict[str, Constant]:
        """The weights that start as one constant or as an identity, by name."""
        fixed = set(self.traits.weight_rules.fixed)
        return constant_weights(self.model, fixed)

    def rewind(self) -> None:
        """Back to the state in which a new runner's model starts."""
        self._initial.restore()

    def draw(self, seed: int, shape_seed: int | None = None, transform: str | None = None) -> list[Any]:
        with self.guard("it was drawing inputs", transform=transform):
            device = self.device.torch_device
            inputs = self.loaded.draw_inputs(seed, device, shape_seed)
            self.own_dtypes.update(tensor.dtype for tensor in tensors_in(inputs))
            inputs = cast(inputs, device, self.dtype)
            if any(tensor.layout != torch.strided for tensor in tensors_in(inputs)):
                raise BadProblem("get_inputs() returns a sparse tensor. Pass its indices and values instead.")
            return inputs

    def draw_many(self, count: int, seed: int) -> list[list[Any]]:
        """At the timed shapes. They are neither moved nor cast, since they are about to be copied."""
        with self.guard("it was drawing inputs"):
            return self.loaded.draw_many(count, seed, self.device.torch_device, TIMED_SHAPE_SEED)

    def answer(self, trial: Trial, run: RunPass = _plainly) -> Outputs:
        """Leaves the trial's inputs as they are."""
        if self.traits.mutated:
            layout, blocks = split_blocks(trial.inputs)
            for at in {layout.owners[position] for position in self.traits.mutated}:
                blocks[at] = copy_of(blocks[at])
            trial = replace(trial, inputs=layout.filled(blocks))
        return self._effect(self.model, trial, run)

    def attempt(self, trial: Trial, within: AbstractContextManager[Any] | None = None) -> Outputs | None:
        """An answer under conditions of our making, where a failure is no fault of the problem."""
        try:
            with within or nullcontext():
                return self.answer(trial)
        except ContextLost:
            raise
        except BadProblem:
            pass
        return None

    def explore(self, trial: Trial, within: AbstractContextManager[Any] | None = None) -> Outputs | None:
        """An attempt after which it is rewound. An output may be a view of state, and is copied first."""
        answer = self.attempt(trial, within)
        kept = answer.copy() if answer and self.traits.stateful else answer
        self.rewind()
        return kept

    def complaint(self, rule: Checker, inputs: list[Any], expected: Outputs, actual: Outputs) -> str | None:
        """What one of the format's own rules finds wrong. An output that makes it raise is wrong."""
        if not returned(expected).tensors.keys() <= actual.tensors.keys():
            return structure_mismatch(expected.leaves, actual.leaves) or "The output is far too large."
        with self.guard(
            "its checker was running", transform=None if actual is expected else CHECKING_AN_ANSWER
        ):
            try:
                said = rule(inputs, returned(expected).tensors, returned(actual).tensors)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                said = f"The problem's checker cannot take this output: {explain_failure(error)}"
        return None if said is None else str(said)[:_LONGEST_COMPLAINT] or "The problem's checker refuses it."

    def refuses_itself(self, inputs: list[Any], answer: Outputs) -> str | None:
        check = self.loaded.adapted.check
        return self.complaint(check, inputs, answer, answer) if check else None

    def exact(self, trial: Trial) -> Outputs | None:
        """The answer in fp64, or None if the reference cannot give one."""
        if self.traits.stateful:
            return None
        try:
            with self.guard("it was copied", transform=trial.transform):
                model = cast_model(copy.deepcopy(self.model), self.device.torch_device, torch.float64)
                wide = cast(trial.inputs, self.device.torch_device, torch.float64)
                wide = map_blocks(copy_of, wide) if self.traits.mutated else wide
            torch.set_default_dtype(torch.float64)
            return self._effect(model, replace(trial, inputs=wide))
        except ContextLost:
            raise
        except BadProblem:
            return None
        finally:
            torch.set_default_dtype(torch.float32)

    @functools.cached_property
    def traits(self) -> Traits:
        with _alone():
            traits = self._probe()
        self.rewind()
        return traits

    def _probe(self) -> Traits:
        inputs = self.draw(TIMED_SHAPE_SEED)
        before, weights = _marks(inputs), _weight_sums(self.model)
        input_bytes = sum(block.nbytes for block in split_blocks(inputs)[1])
        peak_bytes, given = self.device.watch_peak(), map_blocks(torch.Tensor.detach, inputs)
        first = self._call(self.model, Trial(inputs, 0))
        drew = has_drawn_since(seed=0)
        peak = self.weight_bytes + input_bytes + peak_bytes()
        touched = _changed(weights, _weight_sums(self.model))
        updated = [name for name, _ in self.model.named_parameters() if name in touched and name in weights]
        if updated and not self._updated_parameters:
            del self.model, inputs, given, first
            with self.guard("it was loading"):
                self._construct(updated)
            return self._probe()
        output_sizes = [tensor.nbytes for tensor in first.tensors.values()]
        mutated = frozenset(at for at, mark in enumerate(_marks(inputs)) if mark != before[at])
        written = _to_compare(given, mutated, first)
        first |= written_inputs(given, written)
        # An output may be a view of state that the next call changes.
        first = Outputs(first.leaves, {path: _kept(tensor) for path, tensor in first.tensors.items()})
        held = (*tensors_in(inputs), *weights_of(self.model).values(), *first.tensors.values())
        fp32_only = all(tensor.itemsize >= 4 for tensor in held if tensor.is_floating_point())
        del held, given

        def differs(seed: int = 0, redraw: bool = True) -> bool:
            own = self.draw(TIMED_SHAPE_SEED) if mutated and redraw else inputs
            after = written_inputs(own, written)
            return (
                compare(first, self._call(self.model, Trial(own, seed)) | after, self.rules).mismatch
                is not None
            )

        if mutated:
            inputs = self.draw(TIMED_SHAPE_SEED)
        started = time.perf_counter()
        stateful = differs(redraw=False)
        call_s, noisy = time.perf_counter() - started, False
        touched = _changed(weights, _weight_sums(self.model))
        if stateful:
            # Atomic sums differ from call to call too, but they do so from the same state as well.
            self.rewind()
            noisy = differs()
            stateful = not noisy
        changing = self._updated_weights() if touched else {}
        if not (first.tensors or changing):
            raise BadProblem(
                "The reference returns no number and changes none, so there is nothing to compare."
            )
        if changing and not stateful:
            stateful = not first.tensors or (not noisy and self._reads(changing, differs))
        draws_random = drew and not noisy
        if draws_random:
            self.rewind()
            draws_random = differs(seed=1)
        if stateful:
            self._starts = {}
        leaves = split_output(Parts(changing))[0]
        fixed = [name for name in weights if name not in touched and name not in changing]
        return Traits(
            draws_random=draws_random,
            fp32_only=fp32_only,
            mutated=mutated,
            written=written,
            weight_rules=WeightRules(fixed=fixed, changing=leaves, restarted=bool(self._starts)),
            stateful=stateful,
            noisy=noisy,
            call_s=call_s,
            input_bytes=input_bytes,
            output_sizes=output_sizes,
            largest_output=max(map(largest, first.tensors.values()), default=0.0),
            not_finite={path: count_not_finite(tensor) for path, tensor in first.tensors.items()},
            peak_bytes=peak,
        )

    def _updated_weights(self) -> dict[str, torch.Tensor]:
        """Those that a later call changes. One that only the first fills is a table of its own."""
        before = _weight_sums(self.model)
        self._call(self.model, Trial(self.draw(TIMED_SHAPE_SEED + 1, TIMED_SHAPE_SEED), 0))
        changed, buffers = _changed(before, _weight_sums(self.model)), weights_of(self.model)
        return {name: buffers[name] for name in changed if name in buffers and not name.endswith(_COUNTER)}

    def _reads(self, buffers: Collection[str], differs: Callable[[], bool]) -> bool:
        """Whether an output depends on them, as on a cache that another call has just written."""
        if differs():
            return True
        self.rewind()
        initial = weights_of(self.model)
        if not all(name in initial for name in buffers):
            return True
        self._starts = {name: starting_values(initial[name]) for name in buffers}
        self._restart(self.model)
        return differs()

    def _restart(self, model: torch.nn.Module) -> None:
        weights = weights_of(model) if self._starts else {}
        for name, values in self._starts.items():
            storable(weights[name]).copy_(storable(values))

    def _effect(self, model: torch.nn.Module, trial: Trial, run: RunPass = _plainly) -> Outputs:
        """All that a call leaves behind."""
        traits = self.traits
        self._restart(model)
        written = written_inputs(trial.inputs, traits.written)
        outputs = self._call(model, trial, run) | written
        names = traits.changed_buffers if trial.with_buffers else ()
        weights = weights_of(model) if names else {}
        return outputs | Outputs(*split_output(Parts((BUFFER + n, copy_of(weights[n])) for n in names)))

    def _call(self, model: torch.nn.Module, trial: Trial, run: RunPass = _plainly) -> Outputs:
        inputs = trial.inputs
        with self.guard("it was running", transform=trial.transform):
            if trial.seed is not None:
                seed_everything(trial.seed)
            backward = Backward(model, inputs, trained_shapes(model)) if self.settings.with_backward else None
            arguments = self.loaded.adapted.call_arguments(model, backward.inputs if backward else inputs)
            forward = functools.partial(model, *arguments)
            if not backward:
                return Outputs(*split_output(run("forward", forward, arguments)))
            output = run("forward", functools.partial(backward.forward, forward), arguments)
            if trial.gradients is None:
                backward.prepare(trial.seed or 0, trial.gradient_layout)
                gradients = run("backward", backward.run, arguments)
            else:
                gradients = backward.run_from(trial.gradients)
            return Outputs(*split_output(output)) | Outputs(*split_output(gradients))


def written_inputs(inputs: list[Any], positions: Collection[int]) -> Outputs:
    """The blocks that hold these input tensors, as parts of a call's effect. They are not copied."""
    if not positions:
        return Outputs({}, {})
    layout, blocks = split_blocks(inputs)
    return Outputs(*split_output(Parts((f"{INPUT}{at}", blocks[layout.owners[at]]) for at in positions)))


def returned(effect: Outputs, wanted: bool = True) -> Outputs:
    """The parts that a call returns, or else those that it writes in place."""
    paths = [path for path in effect.leaves if path.startswith((INPUT, BUFFER)) != wanted]
    tensors = {path: effect.tensors[path] for path in paths if path in effect.tensors}
    return Outputs({path: effect.leaves[path] for path in paths}, tensors)


def _to_compare(inputs: list[Any], mutated: Collection[int], outputs: Outputs) -> tuple[int, ...]:
    """An input that is changed and then returned is a mere saving of memory, which a kernel need not copy."""
    owners, tensors = split_blocks(inputs)[0].owners, tensors_in(inputs)
    given_back = {(tensor.data_ptr(), tensor.numel()) for tensor in outputs.tensors.values()}
    kept = [at for at in sorted(mutated) if (tensors[at].data_ptr(), tensors[at].numel()) not in given_back]
    return tuple(sorted({owners[at]: at for at in reversed(kept)}.values()))


def _weight_sums(model: torch.nn.Module) -> dict[str, int]:
    return {name: checksum(weight) for name, weight in weights_of(model).items()}


def _changed(before: Mapping[str, int], after: Mapping[str, int]) -> list[str]:
    return [name for name, total in after.items() if before.get(name) != total]


@contextmanager
def _alone() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ReferenceTooLarge(f"The reference does not fit on this device: {str(error)[:160]}") from None


def has_drawn_since(seed: int) -> bool:
    def states() -> list[object]:
        generators = (torch.default_generator, *torch.cuda.default_generators)
        return [
            random.getstate(),
            pickle.dumps(np.random.get_state()),
            *(g.get_state().tolist() for g in generators),
        ]

    now = states()
    seed_everything(seed)
    return now != states()


def _marks(inputs: list[Any]) -> list[tuple[int, int]]:
    return [(write_count(tensor), checksum(tensor)) for tensor in tensors_in(inputs)]


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    return copy_of(tensor) if tensor.nbytes < 1 << 30 else tensor
