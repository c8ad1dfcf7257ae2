"""All that the judge keeps from one job to the next."""

import dataclasses
import gc
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from kernelsweep.evaluator.build.staging import stage_extensions
from kernelsweep.evaluator.build.triton_cache import keep_triton_cache, seed_triton_cache
from kernelsweep.evaluator.isolation.forkserver import ForkServer
from kernelsweep.evaluator.judge.compare import Answer
from kernelsweep.evaluator.judge.device import Neighbours, describe_device
from kernelsweep.evaluator.judge.inputs import Inputs
from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.runners import RunnerPool
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.judge.supervision import Supervision
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.runner.stopwatch import host_sweep
from kernelsweep.evaluator.transfer import cuda_driver
from kernelsweep.evaluator.transfer.conditions import apply_settings

_MOST_SUBJECTS = 16
_KEPT_SHARE = 0.1  # of the device's memory, for references that are not in use
_TIGHT_SHARE = 0.65


@dataclass
class Subject:
    """A reference, and what has been learnt about it."""

    reference: Reference
    inputs: Inputs
    # Of a slow reference, on the seeds that every agent's checks use, with the inputs' checksums.
    answers: dict[int, tuple[list[int], Answer]] = field(default_factory=dict)


class Bench:
    def __init__(
        self, device: torch.device, server: ForkServer, folder: Path, supervision: Supervision
    ) -> None:
        if device.type == "cuda":
            cuda_driver.create_context()
        self.device, self.server, self.folder, self.supervision = device, server, folder, supervision
        self.info = describe_device(device)
        self.runners = RunnerPool(server, self.info, folder)
        self.barred_transforms: frozenset[str] = frozenset()
        self.short_of_memory = False
        # Small results, such as baselines, that outlast the references they came from.
        self.measured: dict[object, Any] = {}
        self._subjects: dict[object, Subject] = {}
        self._sessions = 0
        self._sweep = host_sweep(self.info.cache_bytes) if device.type == "cpu" else None

    def subject(self, job: Job) -> Subject:
        apply_settings(job.settings)
        self.runners.fill(job.settings)
        key = conditions_of(job)
        subject = self._subjects.pop(key, None)
        self._evict(_KEPT_SHARE * self.info.memory_bytes)
        if subject is None:
            reference = Reference(job.problem, job.settings, self.device, self.supervision)
            subject = Subject(reference, Inputs(reference))
        subject.reference.settings = job.settings
        self._subjects[key] = subject
        return subject

    @contextmanager
    def session(self, reference: Reference) -> Iterator[Session]:
        """A new runner, with nothing loaded yet. It is gone when the block ends."""
        traits = reference.traits
        wanted = 2 * traits.peak_bytes + traits.input_bytes + 2 * sum(traits.output_sizes)
        tight = self.short_of_memory or wanted > _TIGHT_SHARE * self.info.memory_bytes
        reference.rewind()
        with ExitStack() as stack:
            runner = self.runners.take(reference.settings)
            stack.callback(runner.discard)
            self._sessions += 1
            stack.callback(setattr, self, "_sessions", self._sessions - 1)
            yield stack.enter_context(closing(Session(runner, reference, tight, self._sweep)))

    @contextmanager
    def submission_session(self, reference: Reference, job: Job) -> Iterator[Session]:
        """With the submission's extensions and its earlier Triton kernels in place."""
        with self.session(reference) as session:
            stage_extensions(job.build, session.runner.scratch)
            seed_triton_cache(job.source, session.runner.scratch / "triton")
            yield session
            session.runner.stop()
            keep_triton_cache(job.source, session.runner.scratch / "triton")

    def watch_neighbours(self) -> Neighbours:
        """Comes before every measurement: it also waits until our own processes leave the device alone."""
        self.runners.settle()
        return Neighbours(self.device, 1 + self._sessions + self.runners.spares)

    def make_room(self) -> None:
        self._subjects.clear()
        gc.collect()
        self.tidy()

    def tidy(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _evict(self, most_bytes: float) -> None:
        def held() -> int:
            return sum(
                subject.reference.weight_bytes + subject.inputs.held_bytes
                for subject in self._subjects.values()
            )

        while self._subjects and (len(self._subjects) >= _MOST_SUBJECTS or held() > most_bytes):
            del self._subjects[next(iter(self._subjects))]


def conditions_of(job: Job) -> tuple[object, ...]:
    """All that decides how a reference behaves and how long it takes."""
    settings = dataclasses.asdict(job.settings)
    return (
        job.problem.digest,
        *(settings[name] for name in ("precision", "tf32", "cpu_threads", "atol", "rtol")),
    )
