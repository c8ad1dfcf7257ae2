"""`kernelsweep export`: writes a run in KernelBench's layout, or as chats, best kernels or solutions."""

import argparse
import pkgutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from kernelsweep.sweep.errors import FINISHED, UsageError
from kernelsweep.sweep.folders import require_writable


class _Format(NamedTuple):
    writer: str  # in sweep.exchange: a function of the episodes and a path, which returns how many it wrote
    left_out_as: str
    is_file: bool = False
    needs_verdict: bool = True


_FORMATS = {
    "kernelbench": _Format("kernelbench_out:write_runs", "unfinished or bad_problem"),
    "chat": _Format("chat_out:write_chats", "unfinished, damaged, bad_problem or imported", is_file=True),
    "kernels": _Format("kernels_out:write_kernels", "not its problem's best correct kernel"),
    "solutions": _Format(
        "solutions_out:write_solutions", "bad_problem or without a kernel", needs_verdict=False
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="DIR")
    add("-o", "--output", type=Path, required=True, metavar="PATH", help="the folder or file to create")
    add(
        "--format",
        type=str.lower,
        choices=_FORMATS,
        help="default: chat if PATH ends in .jsonl, else kernelbench",
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.sweep.exchange.stored import stored_episodes
    from kernelsweep.sweep.store.directory import RunDirectory

    directory = RunDirectory(args.run_dir)
    target = args.output.expanduser().resolve()
    chosen = _FORMATS[args.format or ("chat" if target.suffix.lower() == ".jsonl" else "kernelbench")]
    require_writable(target.parent)
    if target.exists() and (chosen.is_file or not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{args.output} exists, and export overwrites nothing")
    # Unscored episodes are left out: written as failures, they would count against the model.
    scored = (
        each
        for each in stored_episodes(directory)
        if (each.outcome.finished or not chosen.needs_verdict) and each.status != "bad_problem"
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch) / "draft"  # so that the output appears whole or not at all
        written = pkgutil.resolve_name(f"kernelsweep.sweep.exchange.{chosen.writer}")(scored, draft)
        if not written:
            raise UsageError(f"nothing to export: every episode of {args.run_dir} is {chosen.left_out_as}")
        draft.rename(target)
    left_out = len(directory.plan.episodes) - written
    print(
        f"Episodes written to {args.output}: {written}."
        + (f" Left out as {chosen.left_out_as}: {left_out}." if left_out else "")
    )
    return FINISHED
