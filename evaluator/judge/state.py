"""All that the judge keeps from one job to the next."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelsweep.conf.identity import Affects, affecting
from kernelsweep.evaluator.build.jit_cache import keep_jit_cache, seed_jit_cache
from kernelsweep.evaluator.build.staging import stage_extensions
from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.isolation.forkserver import ForkServer
from kernelsweep.evaluator.judge.compare import Outputs
from kernelsweep.evaluator.judge.inputs import Inputs
from kernelsweep.evaluator.judge.protocol import Supervision
from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.runners import RunnerPool
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.runner.stopwatch import host_sweep
from kernelsweep.evaluator.transfer.conditions import apply_settings

_MOST_PREPARED = 16
_KEPT_SHARE = 0.1  # of the device's memory, for references that are not in use
_TIGHT_SHARE = 0.65


@dataclass
class PreparedProblem:
    """A reference, and what has been learnt about it."""

    reference: Reference
    inputs: Inputs
    barred: frozenset[str] = frozenset()  # experiments that have killed a judge
    # Of a slow reference, on the seeds that every agent's checks use, with the inputs' checksums.
    answers: dict[int, tuple[list[int], Outputs]] = field(default_factory=dict)


class JudgeState:
    def __init__(self, device: Device, server: ForkServer, folder: Path, supervision: Supervision) -> None:
        device.open()
        self.device, self.server, self.folder, self.supervision = device, server, folder, supervision
        self.info = device.describe()
        self.runners = RunnerPool(server, self.info, folder)
        self.barred_transforms: frozenset[str] = frozenset()
        self.short_of_memory = False
        # Small results, such as baselines, that outlast the references they came from.
        self.measured: dict[object, Any] = {}
        self._prepared: dict[object, PreparedProblem] = {}
        self._sessions = 0
        self._sweep = None if device.kind.is_gpu else host_sweep(self.info.cache_bytes)

    def prepare(self, job: Job) -> PreparedProblem:
        apply_settings(job.settings)
        self.runners.fill(job.settings)
        key = conditions_of(job)
        prepared = self._prepared.pop(key, None)
        self._evict(_KEPT_SHARE * self.info.memory_bytes)
        if prepared is None:
            reference = Reference(job.problem, job.settings, self.device, self.supervision)
            prepared = PreparedProblem(reference, Inputs(reference))
        prepared.reference.settings, prepared.barred = job.settings, self.barred_transforms
        self._prepared[key] = prepared
        return prepared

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
        """With the submission's extensions and its earlier JIT kernels in place."""
        with self.session(reference) as session:
            stage_extensions(job.build, session.runner.scratch)
            seed_jit_cache(job, session.runner.scratch)
            yield session
            session.runner.stop()
            keep_jit_cache(job, session.runner.scratch)

    def watch_neighbours(self) -> Callable[[], bool | None]:
        """Comes before every measurement: it also waits until our own processes leave the device alone."""
        self.runners.settle()
        return self.device.watch_neighbours(1 + self._sessions + self.runners.spares)

    def is_shared(self) -> bool | None:
        return self.watch_neighbours()()

    def make_room(self) -> None:
        self._prepared.clear()
        gc.collect()
        self.device.release()

    def _evict(self, most_bytes: float) -> None:
        def held() -> int:
            return sum(
                prepared.reference.weight_bytes + prepared.inputs.held_bytes
                for prepared in self._prepared.values()
            )

        while self._prepared and (len(self._prepared) >= _MOST_PREPARED or held() > most_bytes):
            del self._prepared[next(iter(self._prepared))]


def conditions_of(job: Job) -> tuple[str, str]:
    """All that decides how a reference behaves and how long it takes."""
    return job.problem.digest, repr(affecting(job.settings, Affects.AUDIT))
