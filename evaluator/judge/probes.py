"""Last calls of a submission that has passed. They disturb its model, and its runner may not survive."""

import contextlib
from collections.abc import Sequence

from kernelsweep.evaluator.judge.alterations import CONSTANTS, LARGE
from kernelsweep.evaluator.judge.other_weights import new_with_other_constants
from kernelsweep.evaluator.judge.reference import Trial
from kernelsweep.evaluator.judge.verifier import Verifier
from kernelsweep.evaluator.records.verdict import Failure

_MOST_FOLLOWED = 300  # launches


def follow_data(verifier: Verifier, transforms: Sequence[str], by_name: bool) -> None:
    """Finds out whether its own kernels leave a mark on the result. Raises RunnerFailed."""
    evidence, inputs, session = verifier.evidence, verifier.prepared.inputs, verifier.session
    ran = evidence.trace.activities if evidence.trace else []
    if not evidence.own or (len(evidence.own) == len(ran) and not any(each.inner for each in ran)):
        return
    evidence.torch_alone = None
    if len(ran) > _MOST_FOLLOWED:
        return
    # A graph hides the order of its kernels. If one is the submission's own, a new model makes them singly.
    has_graphs, uncaptured = (any(each.in_graph for each in side) for side in (ran, evidence.own))

    def follow(trial: Trial, renewed: bool) -> bool | None:
        with new_with_other_constants(verifier, by_name) if renewed else contextlib.nullcontext():
            call = session.call(trial, "follow", has_graphs=has_graphs, uncaptured=uncaptured)
            alone = call.reply.torch_alone
            # A graph may have been captured before its inputs were there.
            return None if alone and uncaptured and verifier.judge(trial, call.answer).mismatch else alone

    # On the problem's own inputs and weights an honest kernel, such as a clamp, may find nothing to change.
    large = [name for name in transforms if name in LARGE]
    names = dict.fromkeys([*transforms[:1], *({CONSTANTS} & {*transforms}), *large[-1:]])
    trials = (inputs.transformed(evidence.seed, name) for name in names) if names else [verifier.fresh()]
    for trial in trials:
        alone = follow(trial, renewed=uncaptured)
        if alone and not uncaptured and verifier.reference.constants:
            alone = follow(trial, renewed=True)
        if not alone:
            break
    evidence.torch_alone = alone


def look_for_overruns(verifier: Verifier) -> None:
    """Raises RunnerFailed."""
    if overrun := verifier.session.call(verifier.fresh(), fenced=True).reply.overrun:
        message = f"It writes outside its memory: {overrun[:300]}. Mask the stores of the last block."
        verifier.evidence.failure = Failure("incorrect", "illegal memory access", message)
