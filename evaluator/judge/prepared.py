"""A reference, what has been learnt about it, and the answers that it was too slow to give twice."""

import secrets
from dataclasses import dataclass, field

from kernelsweep.evaluator.judge.compare import Outputs
from kernelsweep.evaluator.judge.inputs import Inputs
from kernelsweep.evaluator.judge.reference import Reference, Trial

_WORTH_KEEPING_S, _MOST_KEPT_BYTES = 0.02, 16 << 20

_Answers = dict[int | None, tuple[list[int], Outputs]]  # by a trial's seed, with the checksums of its inputs


@dataclass
class PreparedProblem:
    reference: Reference
    inputs: Inputs
    barred: frozenset[str] = frozenset()  # experiments that have killed a judge
    _public: _Answers = field(default_factory=dict)  # on the seeds that every agent's checks use
    _secret: _Answers = field(default_factory=dict)  # one at most, on the draw that was made ahead
    _unused_seed: int | None = None

    @property
    def keeps_answers(self) -> bool:
        traits = self.reference.traits
        small = sum(traits.output_sizes) <= _MOST_KEPT_BYTES
        return small and traits.call_s > _WORTH_KEEPING_S and not traits.stateful

    def answer(self, trial: Trial, public: bool) -> Outputs:
        kept = self._public.get(trial.seed) if public else self._secret.pop(trial.seed, None)
        if kept and kept[0] == trial.checksums():
            return kept[1]
        answer = self.reference.answer(trial)
        if public and self.keeps_answers:
            self._public |= _kept(trial, answer)
        return answer

    def answer_a_secret_draw(self) -> None:
        """For the next call that wants new inputs, which in a check is the traced one."""
        if self.keeps_answers and self._unused_seed is None:
            trial = self.inputs.timed(seed := secrets.randbits(32))
            self._secret = _kept(trial, self.reference.answer(trial))
            self._unused_seed = seed

    def take_secret_draw(self) -> Trial | None:
        """No draw is given out twice."""
        seed, self._unused_seed = self._unused_seed, None
        return None if seed is None else self.inputs.timed(seed)


def _kept(trial: Trial, answer: Outputs) -> _Answers:
    return {trial.seed: (trial.checksums(), answer.copy())}
