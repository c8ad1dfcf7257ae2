"""The judge's process: takes one job at a time from its station."""

import base64
import dataclasses
import functools
import gc
import os
import pickle
import shutil
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from kernelsweep.evaluator.audit.action import audit
from kernelsweep.evaluator.devices import DEVICES
from kernelsweep.evaluator.isolation.channel import MAX_MESSAGE_BYTES, Channel, ChannelClosed
from kernelsweep.evaluator.isolation.forkserver import ForkServer, shared_server
from kernelsweep.evaluator.isolation.lifetime import die_with_parent
from kernelsweep.evaluator.judge import fused_survey, inspection, judging, workloads
from kernelsweep.evaluator.judge.baselines import ceilings_of
from kernelsweep.evaluator.judge.reference import ContextLost, ReferenceTooLarge
from kernelsweep.evaluator.judge.runners import LateBuild
from kernelsweep.evaluator.judge.state import JudgeState
from kernelsweep.evaluator.judge.supervision import Supervision
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Action, Evaluation, Job
from kernelsweep.evaluator.station.protocol import (
    AboutToMeasure,
    FillDeviceCaches,
    JobEnded,
    JudgeReady,
    OpenDevice,
    RunJob,
    SpareAtRest,
    receive_order,
    send_report,
)
from kernelsweep.evaluator.transfer.conditions import apply_settings

_Order = TypeVar("_Order")

ACTIONS: dict[Action, Callable[[JudgeState, Job], Evaluation]] = {
    "audit": audit,
    "check": judging.judge,
    "measure": judging.judge,
    "submit": judging.judge,
    "profile": inspection.profile,
    "roofline": inspection.roofline,
    "disassemble": inspection.disassemble,
    "sanitize": inspection.sanitize,
}


def main(folder: str, station_pid: str, station_fd: str, server_fd: str) -> None:
    die_with_parent(int(station_pid))
    station = Channel(socket.socket(fileno=int(station_fd)))
    try:
        if state := _open(station, ForkServer.attach(int(server_fd)), Path(folder)):
            while True:
                order = receive_order(station)
                assert isinstance(order, RunJob | FillDeviceCaches)
                ended = _serve(state, order) if isinstance(order, RunJob) else _fill_caches(state, order)
                send_report(station, ended)
    except ChannelClosed:  # the station is gone, and cannot tidy up
        shutil.rmtree(folder, ignore_errors=True)


def confined_main(station: Channel) -> None:
    """Its cache ends with it, so what it has measured goes to the station, for the tenant's next judge."""
    if not (state := _open(station, shared_server(), Path(os.getcwd()))):
        return
    order = _next(station, RunJob)
    if order.notes:  # only this tenant's own judges have written them
        state.measured.own.update(pickle.loads(base64.b64decode(order.notes)))
    while True:
        ended = _serve(state, order)
        notes = base64.b64encode(pickle.dumps(state.measured.own)).decode()
        # After a fault the nested fork server may be gone, and only a new judge gets a new one.
        lost = ended.judge_lost or bool(ended.harness_error)
        fits = len(notes) < MAX_MESSAGE_BYTES // 2
        send_report(station, dataclasses.replace(ended, judge_lost=lost, notes=notes if fits else None))
        order = _next(station, RunJob)


def _next(station: Channel, kind: type[_Order]) -> _Order:
    order = receive_order(station)
    assert isinstance(order, kind)
    return order


def _open(station: Channel, server: ForkServer, folder: Path) -> JudgeState | None:
    """Tells the station what the device is, or why it cannot be used."""

    def await_spare_judge() -> int:
        send_report(station, AboutToMeasure())
        return _next(station, SpareAtRest).processes

    order = _next(station, OpenDevice)
    supervision = Supervision(functools.partial(send_report, station), await_spare_judge)
    try:
        state = JudgeState(DEVICES[order.device_type], server, folder, supervision, order.cards)
        card = _keep_to_own_cards(order.cards) if state.device.kind.is_gpu else None
    except Exception as error:
        send_report(station, JobEnded(harness_error=f"cannot use the {order.device_type} device: {error}"))
        return None
    if order.settings and order.cards == 1:
        state.runners.fill(order.settings)
        state.runners.settle()
    gc.freeze()  # or a full collection would hold the card for over a tenth of a second
    send_report(station, JudgeReady(state.info, 1 + state.runners.count, card))
    return state


def _keep_to_own_cards(count: int) -> str:
    """All that it starts gets these cards alone. By UUID, since CUDA and NVML may number cards apart."""
    cards = [torch.cuda.get_device_properties(number) for number in range(count)]
    if len(kinds := {card.name for card in cards}) > 1:
        raise HarnessError(f"its ranks would be on {' and '.join(sorted(kinds))}; set CUDA_VISIBLE_DEVICES")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    names = first if first.startswith("MIG-") else ",".join(f"GPU-{card.uuid}" for card in cards)
    os.environ["CUDA_VISIBLE_DEVICES"] = names
    return names


def _fill_caches(state: JudgeState, order: FillDeviceCaches) -> JobEnded:
    apply_settings(order.settings)
    ceilings_of(state)
    if state.device.kind.is_gpu:
        fused_survey.precompile()
    return JobEnded()


def _serve(state: JudgeState, order: RunJob) -> JobEnded:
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
        ended = JobEnded(evaluation=evaluation, steps_s=dict(state.steps))
    except LateBuild as late:
        ended = JobEnded(evaluation=Evaluation(action=order.job.action, late_request=late.request))
    except ContextLost as error:
        return JobEnded(bad_problem=str(error), bar_transform=error.transform, judge_lost=True)
    except BadProblem as error:
        ended = JobEnded(bad_problem=str(error))
    except HarnessError as error:
        ended = JobEnded(harness_error=str(error))
    except Exception:
        return JobEnded(harness_error=f"the judge failed:\n{traceback.format_exc(limit=-6)}", judge_lost=True)
    if not state.device.works():
        return dataclasses.replace(ended, judge_lost=True)
    if not order.job.cards:  # a judge of several cards ends with its job
        state.end_job(workloads.as_judged(order.job).settings)
    return ended


def _perform(state: JudgeState, job: Job) -> Evaluation:
    """A job that runs out of memory is run once more, after the judge has dropped all that it keeps."""
    state.short_of_memory = False
    while True:
        try:
            return (ACTIONS[job.action] if job.ahead is None else judging.prepare)(state, job)
        except (torch.OutOfMemoryError, ReferenceTooLarge) as error:
            if state.short_of_memory:
                if isinstance(error, ReferenceTooLarge) and not state.is_shared():
                    raise
                raise HarnessError(f"the device is too full to judge this: {str(error)[:300]}") from None
        state.short_of_memory = True
        state.make_room()


if __name__ == "__main__":
    main(*sys.argv[1:])
