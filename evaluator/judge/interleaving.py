"""Times the reference after each timed call of a submission, so that drift reaches both sides alike."""

from collections.abc import Callable

from kernelsweep.evaluator.judge.evidence import Series
from kernelsweep.evaluator.judge.examiner import SLOW_CALL_US, Examiner
from kernelsweep.evaluator.judge.inputs import Trial
from kernelsweep.evaluator.judge.reference import Reference
from kernelsweep.evaluator.judge.runners import RunnerFailed
from kernelsweep.evaluator.judge.state import JudgeState


class Interleaving:
    """The submission's processes are stopped while the reference runs, and never see its answer.

    A failure of the reference's runner may be the submission's doing, so it only ends the interleaving.
    """

    def __init__(self, state: JudgeState, examiner: Examiner) -> None:
        self.series: Series | None = Series()
        self._runner = state.reference_runner
        self._reference, self._submission = examiner.reference, examiner.session.runner

    @staticmethod
    def suits(state: JudgeState, reference: Reference) -> bool:
        """Slow calls lie too far apart to share their drift, and a reference with state has one history."""
        quick = reference.traits.call_s * 1e6 < SLOW_CALL_US
        return quick and not reference.traits.stateful and state.has_room_for_two(reference)

    def warm_up(self, fresh: Callable[[], Trial], calls: int) -> None:
        for _ in range(calls):
            self._follow(fresh())

    def restart(self) -> Callable[[Trial], None]:
        """Returns what to call with the inputs of each timed call, after it."""
        self.series = self.series and Series()
        return self._follow

    def _follow(self, trial: Trial) -> None:
        if self.series is None:
            return
        try:
            with self._submission.paused():
                self._runner.session(self._reference).call(trial).add_to(self.series)
        except RunnerFailed:
            self._runner.drop()
            self.series = None
