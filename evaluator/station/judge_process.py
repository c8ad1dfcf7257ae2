"""The judge's process: takes one job at a time from its station."""

import shutil
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from kernelsweep.evaluator.audit.action import audit
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.isolation.forkserver import ForkServer
from kernelsweep.evaluator.isolation.lifetime import die_with_parent
from kernelsweep.evaluator.judge import inspection, workloads
from kernelsweep.evaluator.judge.reference import ContextLost, ReferenceTooLarge
from kernelsweep.evaluator.judge.runners import LateBuild
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.supervision import Supervision
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.station.protocol import Order, Outcome, Report

ACTIONS: dict[Action, Callable[[JudgeState, Job], Evaluation]] = {
    "audit": audit,
    "check": workloads.check,
    "measure": workloads.measure,
    "submit": workloads.submit,
    "profile": inspection.profile,
    "roofline": inspection.roofline,
    "disassemble": inspection.disassemble,
    "sanitize": inspection.sanitize,
}


def main(device_type: str, folder: str, station_pid: str, station_fd: str, server_fd: str) -> None:
    die_with_parent(int(station_pid))
    station = Connection(int(station_fd))
    if (state := start(device_type, ForkServer.attach(int(server_fd)), folder, station.send)) is None:
        return
    try:
        while True:
            station.send(serve(state, station.recv()))
    except (EOFError, ConnectionError):  # the station is gone, and cannot tidy up
        shutil.rmtree(folder, ignore_errors=True)


def start(
    device_type: str, server: ForkServer, folder: str, tell: Callable[[Report], None]
) -> JudgeState | None:
    """Tells the station what the device is, or why it cannot be used."""
    try:
        state = JudgeState(DEVICES[device_type], server, Path(folder), Supervision(tell))
    except Exception as error:
        tell(Outcome(harness_error=f"cannot use the {device_type} device: {error}", judge_lost=True))
        return None
    tell(state.info)
    return state


def serve(state: JudgeState, order: Order) -> Outcome:
    state.barred_transforms = order.barred_transforms
    state.steps.clear()
    try:
        job = workloads.as_judged(order.job)
        evaluation = _perform(state, job)
        if (
            job.action == "submit"
            and job.settings.profile_submission
            and evaluation.verdict
            and evaluation.ok
        ):
            evaluation = inspection.with_profile(state, job, evaluation)
        outcome = Outcome(evaluation=evaluation.model_copy(update={"steps_s": dict(state.steps)}))
    except LateBuild as late:
        outcome = Outcome(evaluation=Evaluation(action=order.job.action, late_request=late.request))
    except ContextLost as error:
        return Outcome(bad_problem=str(error), bar_transform=error.transform, judge_lost=True)
    except BadProblem as error:
        outcome = Outcome(bad_problem=str(error))
    except HarnessError as error:
        outcome = Outcome(harness_error=str(error))
    except Exception:
        return Outcome(harness_error=f"the judge failed:\n{traceback.format_exc(limit=-6)}", judge_lost=True)
    if not state.device.works():
        return Outcome(outcome.evaluation, outcome.harness_error, outcome.bad_problem, judge_lost=True)
    state.end_job(order.job.settings)
    return outcome


def _perform(state: JudgeState, job: Job) -> Evaluation:
    """Out of memory, it is run once more with all else cleared away."""
    state.short_of_memory = False
    while True:
        try:
            return (ACTIONS[job.action] if job.ahead is None else workloads.prepare)(state, job)
        except (torch.OutOfMemoryError, ReferenceTooLarge) as error:
            if state.short_of_memory:
                if isinstance(error, ReferenceTooLarge) and not state.is_shared():
                    raise
                raise HarnessError(f"the device is too full to judge this: {str(error)[:300]}") from None
        state.short_of_memory = True
        state.make_room()


if __name__ == "__main__":
    main(*sys.argv[1:])
