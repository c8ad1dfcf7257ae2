"""A scoreboard of judges: how many wrong kernels each passes, and how many right ones it fails.

    python -m benchmarks.scoreboard OUT [--kernelbench DIR] [--sol DIR] [--cases] [--solver DIR]
        [--kernelbench-com DIR] [--runs DIR ...] [--jobs N] [--minutes M]

Beside us, the judges are checkouts of ScalingIntelligence/KernelBench and NVIDIA/SOL-ExecBench. Each is asked
only whether a kernel is right, so we do not require a kernel of the submission's own. The peers confine
nothing: run this on a machine that you can throw away. Without a GPU, only --cases can be judged.

Kernels are taken in a fixed random order, and each answer is written to OUT/JUDGE.jsonl as it comes. A second
run goes on where the first stopped, and asks again where a judge ran out of memory or had a fault of its own.

A kernel's label comes from labels.json, or for our own cases from the tests. Any other has the label that all
of its judges, and at least two, agree on. The exit code is 1 while one lacks a label or an answer, or if we
pass a wrong kernel or fail 2% of the right ones.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from benchmarks.scoreboard import kernels
from benchmarks.scoreboard.judges import US, Answer, ask_peer, ask_us
from benchmarks.scoreboard.kernels import Kernel
from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.local import LocalWorkers, local_settings

_MOST_FAILED = 0.02


class Answers:
    """Of one judge. A line that a kill cut short is passed over."""

    def __init__(self, path: Path) -> None:
        self._path, self.by_kernel = path, {}
        for line in path.read_text().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):
                row = json.loads(line)
                self.by_kernel[row["kernel"]] = Answer(row["outcome"], row["said"])

    def is_settled(self, kernel: Kernel) -> bool:
        return kernel.name in self.by_kernel and self.by_kernel[kernel.name].outcome != "error"

    def passed(self, kernel: Kernel) -> bool | None:
        answer = self.by_kernel.get(kernel.name)
        return {"passed": True, "failed": False}.get(answer.outcome) if answer else None

    def add(self, kernel: Kernel, answer: Answer, seconds: float) -> None:
        self.by_kernel[kernel.name] = answer
        row = {"kernel": kernel.name, **answer._asdict(), "seconds": round(seconds, 1)}
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps(row)}")


async def ask_all(chosen: list[Kernel], answers: dict[str, Answers], args: argparse.Namespace) -> None:
    waiting = iter(chosen)
    for lock in args.output.glob("builds/*/*/lock"):  # torch would wait for ever on that of a killed build
        lock.unlink()

    async def work() -> None:
        for kernel, judge in ((kernel, judge) for kernel in waiting for judge in answers):
            if answers[judge].is_settled(kernel):
                continue
            started, answer = time.monotonic(), await judges[judge](kernel)
            answers[judge].add(kernel, answer, seconds := time.monotonic() - started)
            print(f"{kernel.name}: {judge}: {answer.outcome} in {seconds:.0f} s", file=sys.stderr, flush=True)

    with LocalWorkers(sharing=max(args.jobs // len(answers), 1)) as workers:
        judges: dict[str, Callable[[Kernel], Awaitable[Answer]]] = {
            name: partial(ask_peer, name, checkout, args.output / "builds", args.timeout, workers)
            for name, checkout in peers_of(args).items()
        }
        judges[US] = partial(ask_us, AsyncEvaluator(workers))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(args.minutes and 60 * args.minutes), asyncio.TaskGroup() as group:
                for _ in range(args.jobs):
                    group.create_task(work())


def label_of(kernel: Kernel, answers: dict[str, Answers], labels: dict[str, dict]) -> bool | None:
    """Whether it is right at the workloads that are judged. A wrong one may be right at the first few."""
    if label := labels.get(kernel.name):
        return label["right"] or 0 < len(kernel.problem.workloads) <= label.get("right_workloads", 0)
    if kernel.right is not None:
        return kernel.right
    votes = [vote for each in answers.values() if (vote := each.passed(kernel)) is not None]
    return votes[0] if len(votes) > 1 and len(set(votes)) == 1 and not (kernel.doubted and votes[0]) else None


def report(chosen: list[Kernel], answers: dict[str, Answers], labels: dict[str, dict]) -> bool:
    """Prints the table, and each kernel that someone should look into. Returns whether the targets hold."""
    done = [kernel for kernel in chosen if all(each.is_settled(kernel) for each in answers.values())]
    # By collection, judge and label: whether the judge erred, for each kernel.
    errors: dict[tuple[str, str, bool], list[bool]] = defaultdict(list)
    unlabelled = 0
    for kernel in done:
        right = label_of(kernel, answers, labels)
        votes = {judge: vote for judge, each in answers.items() if (vote := each.passed(kernel)) is not None}
        unlabelled += right is None
        for judge, vote in votes.items() if right is not None else ():
            errors[kernel.collection, judge, right].append(vote != right)
        if right is None or votes.get(US) != right:
            print(f"{kernel.name} {'has no label' if right is None else 'is misjudged by us'}")
            for judge in votes:
                outcome, said = answers[judge].by_kernel[kernel.name]
                print(f"    {judge} {outcome}: {' '.join(said.split())[:400]}")
    print("\n| Kernels | Judge | Wrong ones passed | Right ones failed |\n|---|---|---|---|")
    for collection in sorted({kernel.collection for kernel in done}):
        for judge in answers:
            if any(counts := [errors[collection, judge, right] for right in (False, True)]):
                print(f"| {collection} | {judge} |", *(f"{sum(each)} of {len(each)} |" for each in counts))
    print(
        f"\n{len(done)} of {len(chosen)} kernels have every answer, and {unlabelled} of those lack a label."
    )
    passed, failed = (
        [erred for key, each in errors.items() if key[1:] == (US, right) for erred in each]
        for right in (False, True)
    )
    is_whole = len(done) == len(chosen) and not unlabelled
    return is_whole and not any(passed) and sum(failed) < _MOST_FAILED * max(len(failed), 1)


def peers_of(args: argparse.Namespace) -> dict[str, Path]:
    given = {"KernelBench": args.kernelbench, "SOL-ExecBench": args.sol}
    return {name: checkout for name, checkout in given.items() if checkout}


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).absolute()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("output", type=lambda text: Path(text).absolute())
    add("--kernelbench", type=folder, help="a checkout of ScalingIntelligence/KernelBench")
    add("--sol", type=folder, help="a checkout of NVIDIA/SOL-ExecBench")
    add("--cases", action="store_true", help="our own, from tests/evaluator/cases")
    add("--solver", type=folder, help="a checkout of bras6379/sol-execbench-solver")
    add("--kernelbench-com", type=folder, help="a checkout of Infatoshi/kernelbench.com")
    add(
        "--runs",
        type=folder,
        nargs="+",
        default=[],
        help="technoabsurdist/KernelBench, hzeng2000/KernelBench",
    )
    add("--only", default="", help="a pattern for the kernels' names")
    add("--skip", type=int, default=0, help="leave out the first so many of the random order")
    add("--count", type=int, help="only the next so many")
    add("--workloads", type=int, help="only the first so many of each problem")
    add("--jobs", type=int, default=1, help="kernels that are worked on at once")
    add("--minutes", type=float, help="stop after this long")
    add("--timeout", type=float, default=900, help="seconds for a peer's answer, its build included")
    args = parser.parse_args()
    settings = local_settings()
    found = list(kernels.own_cases(settings.device_kind.is_gpu)) if args.cases else []
    public = [(kernels.solver, args.solver), (kernels.kernelbench_com, args.kernelbench_com)]
    for read, checkout in (*public, *((kernels.runs, each) for each in args.runs)):
        if checkout and not settings.device_kind.is_gpu:
            parser.error(f"the kernels in {checkout} need an NVIDIA GPU, and none is visible")
        found += filter(kernels.can_be_run, read(checkout, args.workloads)) if checkout else []
    random.Random(0).shuffle(found)
    if not (chosen := [each for each in found if re.search(args.only, each.name)][args.skip :][: args.count]):
        parser.error("there are no kernels to judge: give --cases, or a checkout that holds some")
    args.output.mkdir(parents=True, exist_ok=True)
    answers = {judge: Answers(args.output / f"{judge}.jsonl") for judge in (US, *peers_of(args))}
    asyncio.run(ask_all(chosen, answers, args))
    labels = json.loads(Path(__file__).with_name("labels.json").read_text())["labels"]
    return 0 if report(chosen, answers, labels) else 1


if __name__ == "__main__":
    sys.exit(main())
