"""The judge's process: takes one job at a time from its station."""

import shutil
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from kernelsweep.evaluator.isolation.forkserver import ForkServer
from kernelsweep.evaluator.isolation.lifetime import die_with_parent
from kernelsweep.evaluator.judge.actions import ACTIONS
from kernelsweep.evaluator.judge.bench import Bench
from kernelsweep.evaluator.judge.protocol import Order, Outcome
from kernelsweep.evaluator.judge.reference import ContextLost, ReferenceTooLarge, context_works
from kernelsweep.evaluator.judge.runners import LateBuild
from kernelsweep.evaluator.judge.supervision import Supervision
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Evaluation, Job


def main(device_type: str, folder: str, station_pid: str, station_fd: str, server_fd: str) -> None:
    die_with_parent(int(station_pid))
    station = Connection(int(station_fd))
    try:
        if device_type == "cuda" and not torch.cuda.is_available():
            raise HarnessError(f"torch {torch.__version__} finds no GPU. `--backend cpp` needs none")
        bench = Bench(
            torch.device(device_type),
            ForkServer.attach(int(server_fd)),
            Path(folder),
            Supervision(station.send),
        )
    except Exception as error:
        station.send(Outcome(harness_error=f"cannot use the {device_type} device: {error}", judge_lost=True))
        return
    station.send(bench.info)
    try:
        while True:
            station.send(_serve(bench, station.recv()))
    except (EOFError, ConnectionError):  # the station is gone, and cannot tidy up
        shutil.rmtree(folder, ignore_errors=True)


def _serve(bench: Bench, order: Order) -> Outcome:
    bench.barred_transforms = order.barred_transforms
    try:
        outcome = Outcome(evaluation=_perform(bench, order.job))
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
    if not context_works(bench.device):
        return Outcome(outcome.evaluation, outcome.harness_error, outcome.bad_problem, judge_lost=True)
    bench.tidy()
    return outcome


def _perform(bench: Bench, job: Job) -> Evaluation:
    """Out of memory, it is run once more with all else cleared away."""
    bench.short_of_memory = False
    while True:
        try:
            return ACTIONS[job.action](bench, job)
        except (torch.OutOfMemoryError, ReferenceTooLarge) as error:
            if bench.short_of_memory:
                if isinstance(error, ReferenceTooLarge) and not bench.watch_neighbours().seen():
                    raise
                raise HarnessError(f"the device is too full to judge this: {str(error)[:300]}") from None
        bench.short_of_memory = True
        bench.make_room()


if __name__ == "__main__":
    main(*sys.argv[1:])
