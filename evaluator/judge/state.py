"""All that the judge keeps from one job to the next."""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from kernelsweep.conf.identity import Affects, affecting
from kernelsweep.evaluator.build.importing.staging import stage_extensions
from kernelsweep.evaluator.build.jit_cache import keep_jit_cache, list_jit_cache, seed_jit_cache
from kernelsweep.evaluator.devices import Device
from kernelsweep.evaluator.isolation.forkserver import ForkServer
from kernelsweep.evaluator.judge.inputs import Inputs
from kernelsweep.evaluator.judge.measured import Measured
from kernelsweep.evaluator.judge.prepared import PreparedProblem
from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.reference_runner import ReferenceRunner
from kernelsweep.evaluator.judge.runner_pool import RunnerPool
from kernelsweep.evaluator.judge.runners import RunnerHandle
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.judge.supervision import Supervision
from kernelsweep.evaluator.records.job import Job
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.runner.stopwatch import host_sweep
from kernelsweep.evaluator.transfer.conditions import apply_settings

_MOST_PREPARED = 64  # each workload of a problem is one
_KEPT_SHARE = 0.1  # of the device's memory, for references that are not in use
_TIGHT_SHARE, _TWO_RUNNERS_SHARE = 0.65, 0.8


class JudgeState:
    def __init__(self, device: Device, server: ForkServer, folder: Path, supervision: Supervision) -> None:
        device.open()
        self.device, self.server, self.folder, self.supervision = device, server, folder, supervision
        self.info = device.describe()
        self.runners = RunnerPool(server, self.info, folder)
        most_kept = _KEPT_SHARE / 2 * self.info.memory_bytes  # the judge holds the same weights
        self.reference_runner = ReferenceRunner(self.runners, self._new_session, most_kept)
        self.barred_transforms: frozenset[str] = frozenset()
        self.short_of_memory = False
        self.measured = Measured(self.info)
        self.steps: dict[str, float] = defaultdict(float)  # where this job's seconds went
        self._prepared: dict[object, PreparedProblem] = {}
        self._sweep = None if device.kind.is_gpu else host_sweep(self.info.cache_bytes)

    def prepare(self, job: Job) -> PreparedProblem:
        apply_settings(job.settings)
        key = conditions_of(job)
        prepared = self._prepared.pop(key, None)
        self._evict(_KEPT_SHARE * self.info.memory_bytes)
        if prepared is None:
            reference = Reference(job.problem, job.settings, self.device, self.supervision)
            prepared = PreparedProblem(
                reference, Inputs(reference, self.measured.get(("alterable", key)) or {})
            )
        prepared.reference.settings, prepared.barred = job.settings, self.barred_transforms
        self._prepared[key] = prepared
        return prepared

    def transforms_of(self, prepared: PreparedProblem, job: Job) -> list[str]:
        known = len(prepared.inputs.alterable)
        names = prepared.inputs.learn_transforms(prepared.barred)
        if len(prepared.inputs.alterable) > known:
            self.measured.put(("alterable", conditions_of(job)), prepared.inputs.alterable)
        return names

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.steps[name] += time.perf_counter() - started

    @contextmanager
    def session(self, reference: Reference) -> Iterator[Session]:
        """A new runner, with nothing loaded yet. It is killed when the block ends."""
        if self.short_of_memory:
            self.reference_runner.drop()
        if not self.has_room_for_two(reference):
            self.reference_runner.rest()
            self.runners.wait_for_retired()
        reference.rewind()
        runner = self.runners.take(reference.settings)
        try:
            with closing(self._new_session(runner, reference)) as session:
                yield session
        finally:
            self.runners.retire(runner)

    def has_room_for_two(self, reference: Reference) -> bool:
        fits = _bytes_wanted(reference, 2) <= _TWO_RUNNERS_SHARE * self.info.memory_bytes
        return fits and not self._is_tight(reference)

    def end_job(self, settings: EvalSettings) -> None:
        """New runners start while the station waits for its next job."""
        self.reference_runner.rest()
        self.device.release()
        self.runners.fill(settings)

    @contextmanager
    def submission_session(
        self, reference: Reference, job: Job, keep: Callable[[], bool] = lambda: True
    ) -> Iterator[Session]:
        """With its extensions and earlier JIT kernels in place. `keep` is asked whether new ones stay."""
        with self.session(reference) as session:
            scratch = session.runner.scratch
            stage_extensions(job.build, scratch)
            seed_jit_cache(job, scratch)
            seeded = list_jit_cache(scratch)
            yield session
            if list_jit_cache(scratch) != seeded and keep():
                session.runner.stop()
                keep_jit_cache(job, scratch)

    def watch_neighbours(self) -> Callable[[], bool | None]:
        """Comes before every measurement: it also waits until our own processes leave the device alone."""
        self.runners.settle()
        return self.device.watch_neighbours(1 + self.runners.count + self.supervision.await_spare_judge())

    def is_shared(self) -> bool | None:
        return self.watch_neighbours()()

    def make_room(self) -> None:
        self.reference_runner.drop()
        self.runners.wait_for_retired()
        self._prepared.clear()
        gc.collect()
        self.device.release()

    def _is_tight(self, reference: Reference) -> bool:
        return self.short_of_memory or _bytes_wanted(reference, 1) > _TIGHT_SHARE * self.info.memory_bytes

    def _new_session(self, runner: RunnerHandle, reference: Reference) -> Session:
        return Session(runner, reference, self._is_tight(reference), self._sweep)

    def _evict(self, most_bytes: float) -> None:
        def held() -> int:
            return sum(
                prepared.reference.weight_bytes + prepared.inputs.held_bytes
                for prepared in self._prepared.values()
            )

        while self._prepared and (len(self._prepared) >= _MOST_PREPARED or held() > most_bytes):
            del self._prepared[next(iter(self._prepared))]


def _bytes_wanted(reference: Reference, runners: int) -> int:
    """By the judge and so many runners, with the buffers between them."""
    traits, outputs = reference.traits, sum(reference.traits.output_sizes)
    return (1 + runners) * (traits.peak_bytes + outputs) + traits.input_bytes


def conditions_of(job: Job) -> tuple[str, str]:
    """All that decides how a reference behaves and how long it takes."""
    return job.problem.digest, repr(affecting(job.settings, Affects.AUDIT))
