"""`kernelsweep eval`: judges one submission, with no Ray and no model."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from kernelsweep.analysis.output.printable import printable
from kernelsweep.evaluator.records.job import as_data
from kernelsweep.sweep.commands.settings_flags import add_settings_flags, given_settings
from kernelsweep.sweep.errors import FINISHED, UsageError

if TYPE_CHECKING:
    from kernelsweep.evaluator.records.job import Evaluation
    from kernelsweep.evaluator.records.verdict import WorkloadResult

_LINES = (
    ("time", "{kernel_time_us:,.1f} µs, against the reference's {ref_time_us:,.1f} µs"),
    ("timed as", "{timed_as}, and the reference as {ref_timed_as}"),
    ("speedup", "{speedup:,.2f} (95% interval {speedup_ci_low:,.2f} to {speedup_ci_high:,.2f})"),
    ("end to end", "{speedup_e2e:,.2f}, with the time on the host"),
    ("forward", "{kernel_forward_time_us:,.1f} µs, against {ref_forward_time_us:,.1f} µs"),
    ("backward", "{kernel_backward_time_us:,.1f} µs, against {ref_backward_time_us:,.1f} µs"),
    ("held back", "{speedup_held_back:,.2f}, against {speedup_shown:,.2f} on the workloads shown"),
    ("not timed", "{untimed_reason}"),
    ("vs compile", "{speedup_vs_compile:,.2f}, against {ref_compile_time_us:,.1f} µs"),
    ("SOL score", "{sol_score:.2f}"),
    ("published", "{published_score:.3f}, by the problem's own bounds"),
    ("energy", "{energy_j:.3g} J a call"),
    ("launches", "{kernel_launches:,}, against {ref_launches:,}: a fusion ratio of {fusion_ratio:,.2f}"),
    ("memory", "{peak_memory_bytes:,} bytes at the peak, against {ref_peak_memory_bytes:,}"),
    ("error", "{max_abs_err:.2g} at most, {mean_abs_err:.2g} on average"),
    ("trials", "{trials}, with --seed {seed}"),
    ("device", "{device}"),
    ("build", "{build_s:.1f} s ({build_path})"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", metavar="PROBLEM", type=Path, help="a file or folder, of any format")
    parser.add_argument(
        "submission",
        metavar="SUBMISSION",
        type=Path,
        help="a Python module, a solution's JSON, a C++ or CUDA file, or a folder of files",
    )
    parser.add_argument(
        "--workloads", action="append", default=[], metavar="GLOB", help="only these, by name"
    )
    parser.add_argument("--max-workloads", type=int, metavar="N")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--profile", action="store_true", help="also profile it, as profile_kernel does")
    add_settings_flags(parser, leave_out=["profile_submission"])


def run(args: argparse.Namespace) -> int:
    import asyncio

    from kernelsweep.evaluator.evaluator import AsyncEvaluator
    from kernelsweep.evaluator.isolation.level import warn_if_weak
    from kernelsweep.evaluator.local import LocalWorkers, local_settings
    from kernelsweep.problems.discovery import ProblemSelection, read_problem
    from kernelsweep.problems.solutions import read_submission

    try:
        settings = local_settings(**given_settings(args), profile_submission=args.profile)
        selection = ProblemSelection(workloads=args.workloads, max_workloads=args.max_workloads)
        source = read_submission(args.submission)
        whole = read_problem(args.problem, settings.device_type, submission=source)
    except ValueError as error:
        raise UsageError(str(error)) from error
    if (problem := selection.narrowed(whole)) is None:
        names = "; ".join(each.name for each in whole.workloads)
        raise UsageError(f"--workloads matches none of the workloads of {whole.name}: {names}")
    with LocalWorkers() as workers:
        workers.station(settings.device_type)
        warn_if_weak()
        answer = asyncio.run(AsyncEvaluator(workers).call("submit", problem, source, settings))
    print(json.dumps(as_data(answer), indent=2) if args.json else _as_text(answer))
    return FINISHED


def _workload_line(result: "WorkloadResult") -> str:
    parts: list[str] = [result.status or "not reached"]
    if result.speedup and result.kernel_time_us:
        parts.append(f"{result.kernel_time_us:,.1f} µs, a speedup of {result.speedup:,.2f}")
    if result.held_back:
        parts.append("held back")
    return f"{result.name}: {', '.join(parts)}"


def _as_text(answer: "Evaluation") -> str:
    assert answer.verdict
    known = {name: value for name, value in as_data(answer).items() if value is not None}
    lines: list[str] = [answer.verdict.status]
    if answer.verdict.error and answer.verdict.status != "rejected":
        lines.append(answer.verdict.error)
    for label, template in _LINES:
        try:
            lines.append(f"  {label:<11}{template.format(**known)}")
        except KeyError:  # not measured
            continue
    if answer.verdict.kernelbench_correct is None and answer.verdict.source_correct is not None:
        lines.append(f"  {'own rule':<11}{'passes' if answer.verdict.source_correct else 'fails'}")
    lines += [f"  {'workload':<11}{_workload_line(each)}" for each in answer.verdict.workloads]
    lines += [f"  {flag.severity:<11}{flag.name}: {flag.evidence}" for flag in answer.verdict.flag_details]
    return printable("\n".join([*lines, *(["", answer.report] if answer.report else [])]))
