"""`kernelsweep report`: a static site of one or more runs."""

import argparse
from pathlib import Path

from kernelsweep.sweep.commands.analyze import add_selection
from kernelsweep.sweep.errors import FINISHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "-o", "--out", type=Path, required=True, metavar="OUT_DIR", help="a new folder, or an earlier report"
    )
    parser.add_argument(
        "--watch", action="store_true", help="keep it up to date until the sweep has finished"
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.analysis.report.site import changes, write_report
    from kernelsweep.analysis.tables.reader import find_runs
    from kernelsweep.analysis.tables.writer import tables_readable
    from kernelsweep.sweep.commands.results import update_tables, usage_errors, with_current_tables

    out = args.out.expanduser().absolute()
    options = {"by": args.by, "where": args.where, "pool_devices": args.pool_devices, "live": args.watch}
    with usage_errors():
        for each in find_runs(args.paths):
            # Reading would not notice a part of the transcripts that is missing altogether.
            if each.folder and not tables_readable(each.folder):
                update_tables(each.folder)
        for _ in changes(args.paths):
            total, unfinished = with_current_tables(
                args.paths, lambda: write_report(args.paths, out, **options)
            )
            print(
                f"{(out / 'index.html').as_uri()}  ({total:,} episodes, {unfinished:,} unfinished)",
                flush=True,
            )
            if not (args.watch and unfinished):
                break
    return FINISHED
