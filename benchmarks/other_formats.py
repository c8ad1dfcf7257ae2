"""Reads, audits and judges other harnesses' problems and public solutions, from their checkouts.

    python -m benchmarks.other_formats {read,audit,solutions,sweep} -o OUT --sol DIR --gpu-mode DIR
        --robust DIR --kernelbench-com DIR

The checkouts are bras6379/sol-execbench-solver, gpu-mode/reference-kernels, SakanaAI/robust-kbench and
Infatoshi/kernelbench.com. Work is taken in an order fixed by --seed, so a run that is cut short is still a
random sample, and each result is written to OUT as it comes. A second run goes on where the first stopped.
"""

import argparse
import asyncio
import csv
import functools
import html
import itertools
import json
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kernelsweep.evaluator.evaluator import AsyncEvaluator
from kernelsweep.evaluator.local import LocalWorkers, local_settings
from kernelsweep.evaluator.records.audit import Audit
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.problems.discovery import ProblemSelection, find_problems, read_problem
from kernelsweep.problems.record import Problem
from kernelsweep.problems.solutions import as_module, read_submission
from kernelsweep.sweep.auditing import audit_all
from tests.agents.provider import Provider, call
from tests.sweep.harness import Command, kernelsweep, rows, served_by, write_config

# Solutions that start programs or use the network are not run.
_UNSAFE = re.compile(
    r"subprocess|os\.(system|exec|spawn|popen)|\bsystem\(|urllib|requests|socket|shutil|https?:"
)


@dataclass(frozen=True)
class Public:
    """A solution, and what its own harness said of it."""

    name: str
    place: Path  # of its problem
    code: str
    correct: bool
    note: str = ""
    failed_at: tuple[int, ...] = ()  # positions among the workloads

    @property
    def backend(self) -> str:
        return "triton" if "triton.jit" in self.code and "__global__" not in self.code else "cuda"


def sol_solutions(checkout: Path) -> Iterator[Public]:
    """They were judged on a B200. Those that only call PyTorch, which we reject by design, are left out."""
    for file in sorted(checkout.glob("runs/*/candidates/*.json")):
        record = json.loads(file.read_bytes())
        failed = {each["index"]: each["error"] for each in record.get("per_workload") or [] if each["error"]}
        if record.get("submit") and re.search(
            r"triton\.jit|__global__", text := json.dumps(record["submit"])
        ):
            place, note = (
                checkout / "problems" / str(record["task_id"]),
                " ".join(sorted(set(failed.values()))),
            )
            yield Public(
                f"sol/{place.name}/{file.stem}",
                place,
                as_module(text),
                record["correct"],
                note,
                tuple(failed),
            )


def gpu_mode_solutions(checkout: Path) -> Iterator[Public]:
    for file in sorted(checkout.glob("problems/pmpp_v2/*/solutions/*/*.py")):
        name = f"gpu_mode/{file.parents[2].name}/{file.parent.name}/{file.stem}"
        yield Public(name, file.parents[2], read_submission(file), file.parent.name == "correct")


def robust_solutions(checkout: Path) -> Iterator[Public]:
    csv.field_size_limit(1 << 30)
    with open(checkout / "highlighted/results.csv", newline="", encoding="utf-8") as table:
        for row in csv.DictReader(table):
            task, direction = row["CUDA Filename"].split("/")[2:4]
            code = read_submission(checkout / "highlighted" / task / direction / "kernel.cu")
            place = checkout / "tasks" / task / f"func_{direction}.py"
            yield Public(f"robust/{task}/{direction}", place, code, row["Correct"] == "True")


def kernelbench_com_solutions(checkout: Path) -> Iterator[Public]:
    for problem in ("01_fp8_gemm", "03_paged_attention", "05_topk_bitonic"):
        for file in sorted(checkout.glob(f"public/data/rundetail/h100/*_{problem}.json")):
            record, code = (
                json.loads(file.read_bytes()),
                checkout / f"public/runs/h100/{file.stem}_solution.py.txt",
            )
            if code.exists():
                place, note = (
                    checkout / "benchmarks/hard/problems-h100" / problem,
                    record["failure_reason"] or "",
                )
                yield Public(
                    f"kernelbench_com/{file.stem}", place, read_submission(code), record["correct"], note
                )


def public_solutions(args: argparse.Namespace) -> list[Public]:
    """Each format in turn, and each format's in a random order."""
    readers = {
        args.sol: sol_solutions,
        args.kernelbench_com: kernelbench_com_solutions,
        args.robust: robust_solutions,
        args.gpu_mode: gpu_mode_solutions,
    }
    groups = [
        [each for each in reader(path) if not _UNSAFE.search(each.code)] for path, reader in readers.items()
    ]
    for group in groups:
        random.Random(args.seed).shuffle(group)
    return [each for turn in itertools.zip_longest(*groups) for each in turn if each]


class Results:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self.rows = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        self.names = {row["name"] for row in self.rows}

    def add(self, **row: object) -> None:
        with self._lock, self._path.open("a") as file:
            self.rows.append(row)
            print(json.dumps(row), file=file)

    def tally(self, *columns: str) -> None:
        print(f"{len(self.rows)} in {self._path.name}, by {', '.join(columns)}:")
        for key, count in sorted(
            Counter(tuple(str(row.get(c)) for c in columns) for row in self.rows).items()
        ):
            print(f"{count:5}  {'  '.join(key)}")


def read(args: argparse.Namespace) -> None:
    for path in (
        args.sol / "problems",
        args.gpu_mode,
        args.robust / "tasks",
        args.kernelbench_com / "benchmarks/hard",
    ):
        started = time.perf_counter()
        problems = find_problems(ProblemSelection(paths=[str(path)]), "original", "cuda")
        needs = Counter(unmet[0] for each in problems if (unmet := each.needs.unmet("an H100", "9.0")))
        workloads, seconds = sum(len(each.workloads) for each in problems), time.perf_counter() - started
        print(
            f"{path}: {len(problems)} problems, {workloads} workloads, {seconds:.1f} s; unmet {dict(needs)}"
        )


def audit(args: argparse.Namespace) -> None:
    """robust-kbench's 200 copies of KernelBench problems are left out: they would crowd the sample."""
    own = [task for task in sorted((args.robust / "tasks").iterdir()) if task.name != "kernelbench"]
    paths = [
        args.sol / "problems",
        args.gpu_mode,
        *own,
        args.kernelbench_com / "benchmarks/hard/problems-h100",
    ]
    settings = local_settings(timeout_s=args.timeout)
    selection = ProblemSelection(paths=list(map(str, paths)), max_workloads=args.max_workloads)
    problems = find_problems(selection, "original", settings.device_type)
    random.Random(args.seed).shuffle(problems)
    results = Results(args.output / "audits.jsonl")
    chosen = [each for each in problems[args.start : args.stop] if each.name not in results.names]

    def add(problem: Problem, result: Audit | HarnessError) -> None:
        label = {"name": problem.name, "format": problem.format, "workloads": len(problem.workloads)}
        if isinstance(result, HarnessError):
            results.add(**label, status="error", evidence=[str(result)])
            return
        reasons = sorted({finding.name for finding in result.findings})
        evidence = [finding.evidence for finding in result.findings]
        results.add(**label, status=result.status, reasons=reasons, evidence=evidence)

    audit_all(chosen, settings, add, args.jobs)
    results.tally("format", "status", "reasons")


def solutions(args: argparse.Namespace) -> None:
    results = Results(args.output / "solutions.jsonl")
    wanted = [
        each for each in public_solutions(args)[args.start : args.stop] if re.search(args.only, each.name)
    ]
    chosen = [each for each in wanted if each.name not in results.names]

    async def judge(evaluator: AsyncEvaluator, public: Public) -> None:
        problem = read_problem(public.place, "cuda")
        # A workload that it is recorded to have failed on is always among those that are kept.
        first = problem.workloads[public.failed_at[0]] if public.failed_at else problem.workloads[0]
        ordered = (first, *(each for each in problem.workloads if each is not first))
        selection = ProblemSelection(max_workloads=args.max_workloads)
        problem = selection.narrowed(problem.model_copy(update={"workloads": ordered}))
        settings = local_settings(
            public.backend, compile_baseline=False, timing_budget_s=0.3, trials=3, timeout_s=args.timeout
        )
        label = {
            "name": public.name,
            "format": problem.format,
            "recorded": public.correct,
            "note": public.note,
        }
        try:
            answer = await evaluator.call("submit", problem, public.code, settings)
        except HarnessError as error:
            results.add(**label, status="error", error=str(error))
        else:
            verdict = answer.verdict.model_dump(mode="json", exclude_none=True)
            results.add(**label, **verdict, gpu_s=answer.gpu_s, build_s=answer.build_s)

    async def work(share: list[Public]) -> None:
        # A few at once, so that some build while one has the device.
        slots = asyncio.Semaphore(4)

        async def in_turn(public: Public) -> None:
            async with slots:
                await judge(evaluator, public)

        with LocalWorkers() as workers:
            evaluator = AsyncEvaluator(workers)
            await asyncio.gather(*map(in_turn, share))

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(asyncio.run, (work(chosen[job :: args.jobs]) for job in range(args.jobs))))
    results.tally("format", "recorded", "source_correct", "status")


def sweep(args: argparse.Namespace) -> None:
    fitting = [each for each in public_solutions(args) if each.correct and each.backend == "triton"]
    by_format = {each.name.partition("/")[0]: each for each in reversed(fitting)}
    killed_and_resumed(list(by_format.values()), "triton", args.output, args.max_workloads)


def killed_and_resumed(chosen: list[Public], backend: str, output: Path, max_workloads: int | None) -> None:
    """A scripted model on loopback answers each problem with its public solution."""
    codes = {read_problem(each.place, "cuda").name: each.code for each in chosen}
    run, resumed = output / "sweep", threading.Event()
    asked = itertools.count()

    def script(request):
        if next(asked) >= len(chosen):
            resumed.wait()  # so that half of the episodes are still open at the kill
        code = next(
            code for name, code in codes.items() if f"Problem: {name}\n" in request.messages[1]["content"]
        )
        return call("submit_kernel", kernel_code=code)

    def has_a_verdict() -> bool:
        return any(b"kernel_launches" in journal.read_bytes() for journal in run.glob("journals/*.jsonl"))

    with Provider(script) as provider:
        config = write_config(
            output,
            models={"scripted_replay": served_by(provider, "replay")},
            problems={
                "paths": [str(each.place.absolute()) for each in chosen],
                "max_workloads": max_workloads,
            },
            variants={
                "held": {
                    "backend": backend,
                    "hold_back": 0.25,
                    "compile_baseline": False,
                    "timing_budget_s": 0.3,
                }
            },
            samples=2,
        )
        with Command("run", "--config", config, f"run_dir={run}") as command:
            command.wait_for(has_a_verdict)
        resumed.set()
        print("Killed:", kernelsweep("status", run), flush=True)
        kernelsweep("resume", run)
    kernelsweep("report", run, "-o", output / "report")
    page = html.unescape("".join(file.read_text() for file in (output / "report").rglob("*.html")))
    workloads = rows(run, "workloads")
    print("Episodes:", dict(Counter((row["problem_format"], row["status"]) for row in rows(run))))
    shown = sum(row["workload"] in page for row in workloads)
    held_back = sum(row["held_back"] for row in workloads)
    print(f"Workload rows: {len(workloads)}; held back: {held_back}; in the report: {shown}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    steps = {step.__name__: step for step in (read, audit, solutions, sweep)}
    parser.add_argument("step", choices=steps)
    add_path = functools.partial(parser.add_argument, type=lambda text: Path(text).absolute(), required=True)
    for flag in ("--sol", "--gpu-mode", "--robust", "--kernelbench-com"):
        add_path(flag)
    add_path("-o", "--output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="in the order that the seed gives")
    parser.add_argument("--stop", type=int)
    parser.add_argument("--only", default="", help="a pattern for the names of solutions")
    parser.add_argument("--max-workloads", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=60)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    steps[args.step](args)


if __name__ == "__main__":
    main()
