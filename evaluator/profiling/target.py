"""The program that NVIDIA's tools run: one forward call of a submission. They cannot join a forked runner."""

import os
import sys
import threading
from pathlib import Path
from typing import Any, NoReturn

import torch

from kernelsweep.evaluator.build.intercept import describe_exception
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.runner.loading import load_model
from kernelsweep.evaluator.transfer.conditions import PRECISIONS, apply_settings, cast
from kernelsweep.evaluator.transfer.messages import Failure, Reply
from kernelsweep.problems.loader import load_problem

JOB_FILE, REPLY_FILE = "job.json", "reply.json"


def main(seed: int, warm_up: bool) -> None:
    job = Job.model_validate_json(Path(JOB_FILE).read_bytes())
    reply_file = Path(REPLY_FILE).absolute()

    def reply(**fields: Any) -> None:
        reply_file.write_text(Reply(nonce="", **fields).model_dump_json())

    def ask_for_build(request: dict[str, Any]) -> NoReturn:
        reply(late_request=request)
        os._exit(0)

    device = torch.device(job.settings.device_type)
    apply_settings(job.settings)
    problem = load_problem(job.problem)
    # Until here a failure is the tool's or ours, and leaves no reply.
    inputs = cast(problem.draw_inputs(seed, device), device, PRECISIONS[job.settings.precision])
    torch.cuda.synchronize()
    try:
        model = load_model(problem, job.source, job.settings, device, ask_for_build)
        if warm_up:  # autotuning and lazy set-up are no part of a call
            model(*inputs)
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            model(*inputs)
            torch.cuda.synchronize()
    except BaseException as error:
        reply(failure=Failure(kind="exception", text=describe_exception(error)))
    else:
        reply()


if __name__ == "__main__":
    main(int(sys.argv[1]), warm_up=sys.argv[2] == "warm")
    if threading.active_count() > 1:  # one that the submission left must not keep the tool waiting
        os._exit(0)
