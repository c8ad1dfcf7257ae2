"""A kernel that has been evaluated, and what a model is told about it."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelsweep.agents.history import passed
from kernelsweep.evaluator.records.job import Evaluation

MAX_OUTPUT_CHARS = 24_000


@dataclass(frozen=True)
class Kernel:
    """One evaluation of some code: a row of the `evaluations` table."""

    id: str
    code: str
    evaluation: Evaluation

    @property
    def correct(self) -> bool:
        return passed(self.evaluation)

    @property
    def speedup(self) -> float | None:
        """None unless it is correct and was timed."""
        return self.evaluation.verdict.speedup if self.evaluation.verdict else None

    @property
    def feedback(self) -> str:
        """For a model: its speed, or why it failed."""
        return clip(describe(self.evaluation))


def fastest_first(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Each code once. Untimed correct ones come next, and failures last; ties keep their order."""
    ranked: dict[str, Kernel] = {}
    for kernel in sorted(kernels, key=lambda kernel: (not kernel.correct, -(kernel.speedup or 0.0))):
        ranked.setdefault(kernel.code, kernel)
    return list(ranked.values())


def describe(evaluation: Evaluation) -> str:
    verdict = evaluation.verdict
    if not verdict:
        return evaluation.report or ("Compiled." if evaluation.action == "compile" else "")
    if not evaluation.ok:
        rejecting = [flag for flag in verdict.flag_details if flag.severity == "reject"]
        unsaid = [f"{f.name}: {f.evidence}" for f in rejecting if f.evidence not in (verdict.error or "")]
        return "\n".join(filter(None, [f"Failed: {verdict.status}.", verdict.error, *unsaid]))
    text = f"Passed all {verdict.trials} trials." if verdict.trials else "Passed."
    if verdict.max_abs_err is not None:
        text += f" Largest absolute error: {verdict.max_abs_err:.3g}."
    if evaluation.action != "measure":
        return text
    if verdict.speedup is None:
        return f"{text}\nIt could not be timed."
    if verdict.kernel_time_us and verdict.ref_time_us:
        text += f"\nTime: {verdict.kernel_time_us:,.1f} us. Reference: {verdict.ref_time_us:,.1f} us."
    if verdict.ref_timed_as == "graph" and verdict.timed_as != "graph":
        text += "\nIt could not be replayed as a CUDA graph, so its time includes its launches."
    text += f"\nSpeedup: {verdict.speedup:.3f}x"
    if verdict.speedup_ci_low and verdict.speedup_ci_high:
        text += f" (interval {verdict.speedup_ci_low:.3f} to {verdict.speedup_ci_high:.3f})"
    timed = [each for each in verdict.workloads if each.speedup is not None]
    lines = [f"- {each.name}: {each.speedup:.3f}x" for each in timed] if len(timed) > 1 else []
    return "\n".join([f"{text}.", *lines])


def clip(text: str) -> str:
    if len(text) <= MAX_OUTPUT_CHARS:
        return text
    head, tail = MAX_OUTPUT_CHARS * 3 // 4, MAX_OUTPUT_CHARS // 4
    return f"{text[:head]}\n[{len(text) - head - tail:,} characters left out]\n{text[-tail:]}"
