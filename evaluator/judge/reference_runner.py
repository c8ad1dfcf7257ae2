"""The runner in which references are timed. They are trusted, so one process serves many problems.

That keeps the start of cuBLAS, cuDNN and torch.compile off the card's time for all but the first of them.
"""

from collections.abc import Callable
from contextlib import suppress

from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.runner_pool import RunnerPool
from kernelsweep.evaluator.judge.runners import RunnerFailed, RunnerHandle
from kernelsweep.evaluator.judge.session import Session
from kernelsweep.evaluator.records.base import HarnessError

_MOST_PROBLEMS = 64  # for one process, since each may leave a little behind


class ReferenceRunner:
    """Drop it if it fails."""

    def __init__(
        self, pool: RunnerPool, new_session: Callable[[RunnerHandle, Reference], Session], most_kept: float
    ) -> None:
        """It keeps a model between jobs only if the weights have no more than `most_kept` bytes."""
        self._pool, self._new_session, self._most_kept = pool, new_session, most_kept
        self._session: Session | None = None
        self._limits: object = None
        self._problems = 0
        self._as_loaded = self._resting = False

    def session(self, reference: Reference) -> Session:
        """With the reference loaded."""
        if self._session and not self._can_serve(self._session, reference):
            self.drop()
        loaded = bool(self._session and self._session.reference is reference and self._as_loaded)
        if self._session is None:
            self._session = self._new_session(self._pool.take(reference.settings, compiling=True), reference)
            self._limits, self._problems = _limits_of(reference), 1
        elif self._resting or not loaded:
            self._session.close()
            self._session = self._new_session(self._session.runner, reference)
        self._resting, self._as_loaded = False, loaded
        if not loaded:
            self._session.load(None)
            self._session.give_weights()
            self._as_loaded = True
        return self._session

    def rewind(self) -> None:
        """For a model with state: the next session gets a new one."""
        self._as_loaded = False

    def rest(self) -> None:
        """Gives its memory back."""
        if self._session is None or self._resting:
            return
        if self._session.reference.weight_bytes <= self._most_kept:
            with suppress(RunnerFailed, HarnessError):
                self._session.rest()
                self._resting = True
        if not self._resting:
            self.drop()

    def drop(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
            self._pool.retire(session.runner)

    def _can_serve(self, session: Session, reference: Reference) -> bool:
        if not session.runner.running or self._limits != _limits_of(reference):
            return False
        last, next_ = (
            (p.source, p.modules, p.adapter) for p in (session.reference.problem, reference.problem)
        )
        if last == next_:
            return True
        self._problems += 1
        # What one reference did to its process must neither change another's time nor excuse a submission.
        with suppress(RunnerFailed):
            session.runner.renew()
            changed = session.ask("unload").count
            return not (changed or session.runner.observed) and self._problems <= _MOST_PROBLEMS
        return False


def _limits_of(reference: Reference) -> object:
    settings = reference.settings
    return settings.memory_limit_gb, settings.cpu_threads, settings.tf32
