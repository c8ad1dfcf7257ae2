"""Rewards for training: `KernelReward` for TRL, and `compute_score` and `compute_scores` for verl."""

import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pkgutil import resolve_name
from typing import Any

from kernelsweep.agents.code_blocks import find_module
from kernelsweep.evaluator.evaluator import MOST_IN_FLIGHT
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.settings import MAX_SOURCE_BYTES
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.sweep.api.evaluator import Evaluator
from kernelsweep.sweep.api.sources import Source, entry_points_of

__all__ = ["KernelReward", "compute_score", "compute_scores", "default_rule"]

log = logging.getLogger("kernelsweep.rewards")

_Rule = Callable[[Verdict], float]
_Completion = str | Sequence[Mapping[str, Any]]

_FOR_CORRECTNESS, _MOST_FOR_SPEED = 0.3, 10.0
# These doubt the measurement, not the kernel.
_DOUBTS = {"excessive_speedup", "trace_incomplete"}

_evaluators: dict[str, Evaluator] = {}
_evaluators_lock = threading.Lock()


def default_rule(verdict: Verdict) -> float:
    """0.3 plus the speedup, up to 10, for a correct kernel with no flag. Nothing for a failure or a cheat."""
    suspicions = {flag.name for flag in verdict.flag_details if flag.severity != "note"}
    if verdict.status != "correct" or suspicions - _DOUBTS:
        return 0.0
    return _FOR_CORRECTNESS + (0.0 if suspicions else min(verdict.speedup or 0.0, _MOST_FOR_SPEED))


class KernelReward:
    """A reward function for TRL. Each problem, as source or a path, is in the dataset's `column`.

    It judges with `evaluator`, or else with one that it makes from the other keywords, such as `url`.
    Where the fault is ours or the problem's, the reward is None.
    """

    __name__ = "kernelsweep"  # TRL logs a reward under this

    def __init__(
        self,
        evaluator: Evaluator | None = None,
        *,
        rule: _Rule | str = default_rule,
        column: str = "problem",
        **settings: Any,
    ) -> None:
        if evaluator and settings:
            raise TypeError(f"give {next(iter(settings))} to the Evaluator, or give no Evaluator")
        self._evaluator, self._column, self._settings = evaluator, column, settings
        self._rule: _Rule = resolve_name(rule) if isinstance(rule, str) else rule

    def __call__(
        self, prompts: object = None, completions: Sequence[_Completion] = (), **columns: Any
    ) -> list[float | None]:
        if self._column not in columns:
            raise ValueError(f"the dataset has no column {self._column!r}; name the problems' with column=")
        outcomes = self._judge(columns[self._column], completions)
        if faults := [str(each) for each in outcomes if isinstance(each, Exception)]:
            log.warning("%d of %d completions are unscored: %s", len(faults), len(outcomes), faults[0])
        return [None if isinstance(each, Exception) else float(self._rule(each)) for each in outcomes]

    def _judge(
        self, problems: Sequence[Source], completions: Sequence[_Completion]
    ) -> list[Verdict | Exception]:
        """Equal kernels are judged once, so that noise in their times cannot rank them."""
        evaluator = self._evaluator or _shared_evaluator(self._settings)
        names = {problem: entry_points_of(problem) for problem in dict.fromkeys(problems)}
        pairs = [(each, _code(text, names[each])) for each, text in zip(problems, completions, strict=True)]
        distinct = list(dict.fromkeys(pairs))
        pool = ThreadPoolExecutor(MOST_IN_FLIGHT)
        try:
            outcomes = pool.map(lambda pair: _outcome(evaluator, *pair), distinct)
            by_pair = dict(zip(distinct, outcomes, strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the batch
        return [by_pair[pair] for pair in pairs]


def compute_scores(
    data_sources: object,
    solution_strs: Sequence[str],
    ground_truths: Sequence[Source],
    extra_infos: object = None,
    *,
    url: str | None = None,
    settings: Mapping[str, Any] | None = None,
    rule: _Rule | str = default_rule,
    unscored: float | None = None,
    **_: object,
) -> list[dict[str, float]]:
    """For verl's batch reward manager. Each ground truth is a problem.

    verl cannot leave a sample unscored, so our fault raises HarnessError and a problem's ValueError,
    unless `unscored` says what such a sample gets.
    """
    reward = KernelReward(rule=rule, url=url, **(settings or {}))
    scores = []
    for each in reward._judge(list(ground_truths), solution_strs):
        if isinstance(each, Verdict):
            correct, flagged, speedup = each.status == "correct", each.flagged, each.speedup or 0
            values = (reward._rule(each), correct, flagged, speedup, False)
        elif unscored is None:
            raise each
        else:
            values = (unscored, False, False, 0, True)
        names = ("score", "acc", "flagged", "speedup", "unscored")
        scores.append(dict(zip(names, map(float, values), strict=True)))
    return scores


def compute_score(
    data_source: object, solution_str: str, ground_truth: Source, extra_info: object = None, **options: Any
) -> dict[str, float]:
    """For verl's other reward managers. The options are those of `compute_scores`."""
    return compute_scores([data_source], [solution_str], [ground_truth], [extra_info], **options)[0]


def _shared_evaluator(settings: dict[str, Any]) -> Evaluator:
    """One for each process and choice of settings, since verl calls a plain function for every sample."""
    url = settings.get("url") or (None if settings.get("address") else os.environ.get("KERNELSWEEP_URL"))
    settings = {"compile_baseline": False, **settings, "url": url or None}
    key = json.dumps([os.getpid(), settings], sort_keys=True, default=str)
    with _evaluators_lock:
        if key not in _evaluators:
            _evaluators[key] = Evaluator(**settings)
        return _evaluators[key]


def _outcome(evaluator: Evaluator, problem: Source, code: str) -> Verdict | Exception:
    """Does not retry, since the evaluator and the service's client already have."""
    try:
        verdict = evaluator.evaluate(problem, code)
    except HarnessError as error:
        return error
    if verdict.status == "bad_problem":
        return ValueError(f"a problem cannot be used; `kernelsweep check` finds such ones: {verdict.error}")
    return verdict


def _code(completion: _Completion, entry_points: Sequence[str]) -> str:
    """Empty if there is none. It is judged even so, since a bad problem must leave its whole group unscored.

    Code always ends in a line break, so the Evaluator never takes it for a path.
    """
    if isinstance(completion, str):
        texts = [completion]
    else:
        texts = [
            _text(message.get("content")) for message in completion if message.get("role") == "assistant"
        ]
    for text in reversed(texts):
        answer = text.rpartition("</think>")[2]
        if "<think>" in answer:  # it was cut off while it was still thinking
            continue
        fenced = answer if "```" in answer else f"```python\n{answer}\n```"
        if code := find_module(fenced, entry_points):
            return code[:MAX_SOURCE_BYTES] + "\n"  # if it is cut, it is still over the limit
    return ""


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return str(content or "")
