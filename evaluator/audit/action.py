"""The judge's `audit` action."""

import gc
import re
from collections.abc import Callable
from contextlib import nullcontext

import torch

from kernelsweep.evaluator.audit import cache
from kernelsweep.evaluator.audit.checks import CHECKS, cast_away, not_finite, refused_by_checker
from kernelsweep.evaluator.audit.confined import require_loads_confined
from kernelsweep.evaluator.audit.experiments import AuditedReference
from kernelsweep.evaluator.audit.memory import host_memory_cap, is_host_out_of_memory
from kernelsweep.evaluator.audit.ranks import describe_ranks, require_runs_as_ranks
from kernelsweep.evaluator.audit.values import (
    describe_inputs,
    describe_outputs,
    describe_written,
    imported_source,
)
from kernelsweep.evaluator.judge.reference import ContextLost, Reference, ReferenceTooLarge, returned
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.training_mode import TRAINING_MODE, is_training
from kernelsweep.evaluator.judge.workloads import naming, on_workload
from kernelsweep.evaluator.records.audit import Audit, Finding
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Evaluation, Job
from kernelsweep.evaluator.transfer.conditions import apply_settings
from kernelsweep.problems.tensors import shapes_in

_SHAPE_DRAWS = 6
_LARGE_INPUT_BYTES = 1 << 28
_SLOW_CALL_S = 0.5
_WANTS_A_GPU = re.compile(r"not compiled with CUDA|NVIDIA driver|[Nn]o CUDA GPUs|CUDA (driver|backend)")


def audit(state: JudgeState, job: Job) -> Evaluation:
    if unmet := job.problem.needs.unmet(state.info.name, state.info.arch):
        return Evaluation(action="audit", audit=Audit.failure(*unmet))
    entry = cache.entry_for(job.problem, job.settings, state.info)
    result = cache.recall(entry)
    if result is None:
        result = _audit_workloads(state, job)
        cache.remember(entry, result)
        if not result.usable:
            gc.collect()  # a traceback's frames hold tensors in a cycle
    return Evaluation(action="audit", audit=result)


def _audit_workloads(state: JudgeState, job: Job) -> Audit:
    """Every experiment is made on the first workload. The others only have to work."""
    audits: list[Audit] = []
    for problem in job.problem.split():
        with naming(problem.workload):
            found = _measure(
                state, job.model_copy(update={"problem": problem}), _try_once if audits else _examine
            )
        named = [
            each.model_copy(update={"evidence": on_workload(problem.workload, each.evidence)})
            for each in found.findings
        ]
        audits.append(found.model_copy(update={"findings": named}))
        if not found.usable:
            return audits[-1]
    return audits[0]


def _try_once(audited: AuditedReference) -> Audit:
    found = (check(audited) for check in (not_finite, refused_by_checker))
    return Audit(findings=[finding for finding in found if finding and finding.fatal][:1])


def _measure(state: JudgeState, job: Job, examine: Callable[[AuditedReference], Audit]) -> Audit:
    apply_settings(job.settings)
    cap = nullcontext() if state.device.kind.is_gpu else host_memory_cap(job.settings.memory_limit_gb * 2**30)
    reference = None
    try:
        with cap:
            # Not the reference that submissions are judged by: the experiments change its weights.
            reference = Reference(job.problem, job.settings, state.device, state.supervision)
            result = examine(AuditedReference(reference, state.barred_transforms))
        if examine is _examine and reference.ranks > 1 and result.usable:
            require_runs_as_ranks(state, reference)
        elif examine is _examine and reference.ranks == 1:
            require_loads_confined(state, reference)
    except ContextLost:
        raise
    except (ReferenceTooLarge, torch.OutOfMemoryError) as error:
        if state.is_shared():
            raise HarnessError(f"other programs leave too little of the device: {error!s:.300}") from None
        if not state.short_of_memory:
            raise  # the judge clears the device and asks again
        return Audit.failure("out_of_memory", f"{error!s:.300}")
    except (BadProblem, RuntimeError, MemoryError) as error:
        if is_host_out_of_memory(error):
            return Audit.failure("out_of_memory", f"It does not fit in this machine's free memory. {error}")
        if not isinstance(error, BadProblem):
            raise
        if not state.device.kind.is_gpu and _WANTS_A_GPU.search(str(error)):
            return Audit.failure("will_not_run", f"It needs a GPU: use a backend that runs on one. {error}")
        advice = [cast_away(reference), TRAINING_MODE * is_training(reference)] if reference else []
        return Audit.failure("will_not_run", " ".join(filter(None, [str(error), *advice])))
    return result


def _examine(audited: AuditedReference) -> Audit:
    if audited.reference.ranks > 1:
        inputs, outputs = describe_ranks(audited)
    else:
        inputs = describe_inputs(audited.reference.model, audited.inputs)
        outputs = describe_outputs(returned(audited.answer).leaves)
    shapes, written = shapes_in(audited.inputs), describe_written(audited.reference, audited.inputs)
    findings = _findings(audited)
    return Audit(
        findings=findings,
        inputs=inputs,
        outputs=outputs,
        tolerances=_tolerances(audited),
        forbidden=audited.reference.rules.forbidden,
        draws_random=audited.traits.draws_random,
        training=is_training(audited.reference),
        written=written,
        timed_inputs=audited.repair.name if audited.repair else "",
        imported_source=imported_source(audited.reference),
        shapes_vary=_try_other_shapes(audited, shapes),
    )


def _tolerances(audited: AuditedReference) -> list[str]:
    rules = audited.reference.rules
    dtypes = dict.fromkeys(tensor.dtype for tensor in audited.answer.tensors.values())
    inexact = [
        d for d in dtypes if d.is_floating_point or d.is_complex or rules.tolerance(d).matched_ratio < 1
    ]
    if all(map(rules.is_usual, inexact)):
        return []
    return [f"{str(dtype).removeprefix('torch.')}: {rules.tolerance(dtype).describe()}" for dtype in inexact]


def _findings(audited: AuditedReference) -> list[Finding]:
    """A fatal finding stands alone, since lesser ones follow from it."""
    found: dict[str, Finding] = {}
    for check in CHECKS:
        if finding := check(audited):
            if finding.fatal:
                return [finding]
            found.setdefault(finding.name, finding)
    return list(found.values())


def _try_other_shapes(audited: AuditedReference, first: list[torch.Size]) -> bool:
    """Whether shapes vary. Raises BadProblem if the reference fails on some that it draws."""
    audited.drop_inputs()
    reference, seen = audited.reference, [first]
    for seed in range(1, 3 if audited.traits.input_bytes > _LARGE_INPUT_BYTES else _SHAPE_DRAWS + 1):
        inputs = reference.draw(seed)
        if shapes_in(inputs) not in seen:
            seen.append(shapes_in(inputs))
            try:
                audited.call(inputs)
            except ContextLost:
                raise
            except BadProblem as error:
                drawn = "; ".join(describe_inputs(reference.model, inputs))
                raise BadProblem(
                    f"It runs on only some of its own shapes, and not on {drawn}. {error}"
                ) from error
            if audited.traits.call_s > _SLOW_CALL_S and len(seen) > 2:
                break
        del inputs
    return len(seen) > 1
