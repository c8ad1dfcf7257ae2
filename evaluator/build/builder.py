"""Builds a submission: a runner imports it and says what it wants, and this side compiles that."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelsweep.evaluator.build.arch import default_arch_list
from kernelsweep.evaluator.build.extensions import Answer, answer_request
from kernelsweep.evaluator.build.fast import prepare_fast
from kernelsweep.evaluator.build.outcome import Unsure
from kernelsweep.evaluator.build.request import ExtensionRequest
from kernelsweep.evaluator.build.slots import default_slots
from kernelsweep.evaluator.build.staging import stage_extension
from kernelsweep.evaluator.build.toolchain import find_toolchain, require_toolchain
from kernelsweep.evaluator.build.workshop import (
    SETUP_TIMEOUT_S,
    Effort,
    OverLimit,
    Workshop,
    killed_from_outside,
)
from kernelsweep.evaluator.isolation.channel import Channel, ChannelClosed, ChannelGarbled
from kernelsweep.evaluator.isolation.forkserver import Child, shared_server
from kernelsweep.evaluator.isolation.policy import Policy
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.build import Build, BuildOrder
from kernelsweep.evaluator.records.verdict import Status

log = logging.getLogger(__name__)

MAX_EXTENSIONS = 32
_MAX_ERROR_CHARS = 8000
_SAME_DEATHS = 3
_EXIT_GRACE_S = 5.0


class Builder:
    """Thread-safe. `slots` is how many compilers may run at once."""

    def __init__(self, slots: int | None = None) -> None:
        self._workshop = Workshop(default_slots() if slots is None else slots)
        # An importer mostly waits for its compilers, but each is a process with torch in it.
        self._importers = threading.Semaphore(2 * self.slots)
        self._warming: dict[tuple[str, str | None], threading.Thread] = {}
        self._lock = threading.Lock()

    @property
    def slots(self) -> int:
        return self._workshop.slots.count

    def warm(self, backend: str, arch: str | None) -> threading.Thread:
        """Starts on the precompiled headers. Join the thread to wait for them."""
        shared_server()
        with self._lock:
            if (backend, arch) not in self._warming:
                thread = threading.Thread(target=self._warm, args=(backend, arch), daemon=True)
                thread.start()
                self._warming[backend, arch] = thread
            return self._warming[backend, arch]

    def build(self, order: BuildOrder) -> Build:
        require_toolchain(order.settings.backend)
        asked = time.perf_counter()
        with self._importers:
            start = time.perf_counter()
            job = _Job(order, Effort(self._workshop, order.settings.build_timeout_s))
            try:
                failure, error = job.run()
            except OSError as fault:
                raise HarnessError(f"cannot build in {self._workshop.cache.root}: {fault}") from fault
        extensions = [answer.extension for answer in job.answers.values()]
        paths = {extension.build_path for extension in extensions}
        return Build(
            failure=failure,
            error=error,
            extensions=extensions,
            build_path=next((path for path in ("stock", "fast") if path in paths), None),
            compiled=sum(answer.compiled for answer in job.answers.values()),
            build_s=time.perf_counter() - start - job.effort.queue_s,
            queue_s=start - asked + job.effort.queue_s,
            steps_s=job.effort.steps,
        )

    def close(self) -> None:
        """Ends every compiler. A build that is under way raises HarnessError."""
        self._workshop.close()
        for thread in list(self._warming.values()):
            thread.join(_EXIT_GRACE_S)

    def _warm(self, backend: str, arch: str | None) -> None:
        if backend == "triton":
            return
        try:
            arch_list = default_arch_list(arch) if backend == "cuda" else ""
            tools = find_toolchain(with_cuda=backend == "cuda")
            prepare_fast(Effort(self._workshop, SETUP_TIMEOUT_S), tools, arch_list)
        except (HarnessError, OSError, RuntimeError, Unsure, OverLimit) as error:
            log.debug("headers were not precompiled: %s", error)  # a build that needs them will say so


_Ending = tuple[Status | None, str | None]


class _Killed(Exception):
    """By an operator, by the kernel for want of memory, or by the submission itself."""


@dataclass
class _Job:
    order: BuildOrder
    effort: Effort
    answers: dict[str, Answer] = field(default_factory=dict)
    submission_started: bool = False

    def run(self) -> _Ending:
        try:
            for _ in range(_SAME_DEATHS):
                with contextlib.suppress(_Killed):
                    return self._import_and_build()
            return "crashed", "The process was killed each time that it imported the submission."
        except OverLimit as limit:
            return "timeout" if limit.timed_out else "compile_error", str(limit)
        except ValidationError as invalid:
            return "compile_error", f"The extension cannot be built: {invalid.errors()[0]['msg']}"

    def _import_and_build(self) -> _Ending:
        cache = self.effort.cache
        late = [self._answer(request).extension for request in self.order.late_requests]
        with cache.scratch() as scratch, cache.scratch() as staged:
            memory_bytes = int(self.order.settings.memory_limit_gb * 2**30)
            policy = Policy(scratch, readable=[staged], memory_bytes=memory_bytes)
            with self.effort.timing("import"):
                child = shared_server().spawn("kernelsweep.evaluator.build.importer:main", policy)
            with self.effort.workshop.watching(child):
                failure, error = self._attend(child, staged)
        built = any(answer.extension.library for answer in self.answers.values())
        if late and not failure and not built:
            return "compile_error", late[0].error
        return failure, error

    def _attend(self, child: Child, staged: Path) -> _Ending:
        self.submission_started = False
        try:
            return self._converse(child.channel, staged)
        except TimeoutError:
            if not self.submission_started:
                raise HarnessError("the process that imports submissions does not answer") from None
            return "timeout", f"Importing the submission took over {self.order.settings.timeout_s:g} s."
        except ChannelGarbled:
            return "crashed", "The submission wrote to the harness's channel while it was imported."
        except ChannelClosed:
            return self._death(child)

    def _converse(self, channel: Channel, staged: Path) -> _Ending:
        order = self.order
        arch = order.arch if order.settings.device_type == "cuda" else None
        with self.effort.timing("import"):
            channel.send(
                {
                    "problem": order.problem.model_dump(),
                    "source": order.source,
                    "arch": arch,
                    "staged": str(staged),
                }
            )
            message = channel.receive(max(order.settings.timeout_s, SETUP_TIMEOUT_S))
        if "problem_error" in message:
            return (None, None) if arch else ("bad_problem", message["problem_error"])
        self.submission_started = True
        left_s = order.settings.timeout_s
        for _ in range(MAX_EXTENSIONS + 1):
            start = time.perf_counter()
            with self.effort.timing("import"):
                message = channel.receive(max(left_s, 0.001))
            left_s -= time.perf_counter() - start
            if "request" not in message:
                error = message.get("error")
                return (None, None) if error is None else ("compile_error", _clean(error))
            stage_extension(self._answer(message["request"]).extension, staged)
            channel.send({"staged": True})
        return "compile_error", f"The submission compiles more than {MAX_EXTENSIONS} extensions."

    def _answer(self, described: Any) -> Answer:
        request = ExtensionRequest.model_validate(described)
        if request.key not in self.answers:
            self.answers[request.key] = answer_request(self.effort, self.order, request)
        return self.answers[request.key]

    def _death(self, child: Child) -> _Ending:
        ended = child.cause_of_death()
        self.effort.workshop.check_open()
        if ended.lost or not self.submission_started:
            raise HarnessError(
                f"the process that imports submissions {ended.describe()}: {ended.output[-1000:]}"
            )
        if killed_from_outside(ended):
            raise _Killed
        said = f"\n{ended.output.strip()[-2000:]}".rstrip()
        return "crashed", f"The process {ended.describe()} while it imported the submission.{said}"


def _clean(error: object) -> str:
    return str(error)[:_MAX_ERROR_CHARS].encode(errors="replace").decode()
