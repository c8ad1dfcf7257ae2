"""`kernelsweep export`: writes a run in KernelBench's layout, or as chats for training."""

import argparse
import tempfile
from pathlib import Path

from kernelsweep.sweep.errors import FINISHED, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="DIR")
    add("-o", "--output", type=Path, required=True, metavar="PATH", help="the folder or file to create")
    add(
        "--format",
        type=str.lower,
        choices=("kernelbench", "chat"),
        help="default: chat if PATH ends in .jsonl, else kernelbench",
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.sweep.exchange.chat_out import write_chats
    from kernelsweep.sweep.exchange.kernelbench_out import write_runs
    from kernelsweep.sweep.exchange.stored import stored_episodes
    from kernelsweep.sweep.store.directory import RunDirectory

    directory = RunDirectory(args.run_dir)
    target = args.output.expanduser().resolve()
    chat = args.format == "chat" or (args.format is None and target.suffix.lower() == ".jsonl")
    if target.exists() and (chat or not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{args.output} exists, and export overwrites nothing")
    # Written as failures, the others would count against the model.
    scored = (
        each for each in stored_episodes(directory) if each.outcome.finished and each.status != "bad_problem"
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch) / "draft"  # so that the output appears whole or not at all
        written = (write_chats if chat else write_runs)(scored, draft)
        reasons = "unfinished, bad_problem or imported" if chat else "unfinished or bad_problem"
        if not written:
            raise UsageError(f"nothing to export: every episode of {args.run_dir} is {reasons}")
        draft.rename(target)
    left_out = len(directory.plan.episodes) - written
    print(
        f"Episodes written to {args.output}: {written}."
        + (f" Left out as {reasons}: {left_out}." if left_out else "")
    )
    return FINISHED
