"""`kernelsweep tail`: a sweep's events as they are journaled. It writes nothing."""

import argparse

from kernelsweep.sweep.errors import FINISHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run directory")
    parser.add_argument("episode", metavar="EPISODE", nargs="?", help="the start of an id: show it in full")
    parser.add_argument(
        "-n", "--lines", type=int, default=20, metavar="N", help="earlier events to show first"
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.analysis.output.printable import printable
    from kernelsweep.sweep.following import follow
    from kernelsweep.sweep.store.directory import RunDirectory

    try:
        for text in follow(RunDirectory(args.directory), args.episode, args.lines):
            print(printable(text), flush=True)
    except KeyboardInterrupt:  # the usual way to stop following
        pass
    return FINISHED
