"""`kernelsweep import`: reads KernelBench runs into a run directory."""

import argparse
import os
import shlex
from pathlib import Path

from kernelsweep.evaluator.records.settings import BACKENDS, TOLERANCES, EvalSettings
from kernelsweep.problems.selection import PROBLEM_SETS
from kernelsweep.sweep.errors import FINISHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="FOLDER", help="KernelBench's runs/NAME; each is one model")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the run directory to create")
    add("--problems", type=Path, metavar="PATH", help="default: those of the checkout that holds FOLDER")
    add("--model", type=str.strip, metavar="NAME", help="one name for all folders (default: each one's own)")
    add("--backend", type=str.lower, choices=BACKENDS, default=EvalSettings.backend)
    add("--precision", type=str.lower, choices=TOLERANCES, default=EvalSettings.precision)
    add("--set", dest="problem_set", type=str.lower, choices=PROBLEM_SETS, default="original")


def run(args: argparse.Namespace) -> int:
    from kernelsweep.evaluator.text import one_line
    from kernelsweep.sweep.config.schema import Variant
    from kernelsweep.sweep.exchange.importing import import_runs
    from kernelsweep.sweep.exchange.kernelbench_in import read_run

    runs = [read_run(Path(os.path.abspath(folder.expanduser()))) for folder in args.folders]
    variant = Variant(backend=args.backend, precision=args.precision, problem_set=args.problem_set)
    import_runs(runs, args.output, variant, args.problems, args.model)
    for each in runs:
        events = each.submissions.values()
        unjudged = sum(event.kernel_code is not None and event.verdict is None for event in events)
        counts = {
            "imported": len(events),
            "of them with no recorded verdict": unjudged,
            "results left out for want of a kernel file": each.results_without_kernel,
        }
        print(one_line(f"{each.folder.name}: " + ", ".join(f"{n} {what}" for what, n in counts.items() if n)))
    print(f"For speedups, and our own verdicts: kernelsweep regrade {shlex.quote(str(args.output))}")
    return FINISHED
