"""`kernelsweep review`: list flagged submissions, look at one, and accept or reject it."""

import argparse
from pathlib import Path

from kernelsweep.sweep.errors import FINISHED, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", type=Path, metavar="DIR", help="alone, lists the run's flagged submissions"
    )
    parser.add_argument(
        "episode", nargs="?", metavar="EPISODE", help="its id, or the start of it; alone, shows its kernel"
    )
    decision = parser.add_mutually_exclusive_group()
    decision.add_argument("--accept", metavar="REASON", help="count it as correct and as unflagged")
    decision.add_argument("--reject", metavar="REASON", help="count it as rejected")


def run(args: argparse.Namespace) -> int:
    from rich.console import Console

    from kernelsweep.analysis import reviewing
    from kernelsweep.sweep.commands.results import current_tables, update_tables

    reason = args.reject if args.accept is None else args.accept
    if reason is not None and args.episode is None:
        raise UsageError("name the episode: kernelsweep review DIR EPISODE --accept REASON")
    with current_tables([args.run_dir]):
        if args.episode is None:
            reviewing.print_flagged(args.run_dir, Console())
        elif reason is None:
            reviewing.print_submission(args.run_dir, args.episode, Console())
        else:
            print(reviewing.decide(args.run_dir, args.episode, args.accept is not None, reason))
            update_tables(args.run_dir)
    return FINISHED
