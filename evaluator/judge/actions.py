"""What a station can be asked to do. A new action is one function and one line here."""

from collections.abc import Callable

from kernelsweep.evaluator.audit.action import audit
from kernelsweep.evaluator.judge import judging
from kernelsweep.evaluator.judge.bench import Bench
from kernelsweep.evaluator.profiling import actions as profiling
from kernelsweep.evaluator.records.job import Action, Evaluation, Job

ACTIONS: dict[Action, Callable[[Bench, Job], Evaluation]] = {
    "audit": audit,
    "check": judging.check,
    "measure": judging.measure,
    "submit": profiling.submit,
    "profile": profiling.profile,
    "roofline": profiling.roofline,
    "disassemble": profiling.disassemble,
    "sanitize": profiling.sanitize,
}
