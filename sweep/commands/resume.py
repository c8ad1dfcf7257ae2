"""`kernelsweep resume`: go on from the journals, and take in whatever the overrides add."""

import argparse

from kernelsweep.sweep.errors import FINISHED, UNFINISHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run directory")
    parser.add_argument("--config", metavar="FILE", help="add the models, problems and variants of this file")
    parser.add_argument("--dry-run", action="store_true", help="print what is left and a bound on its cost")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="play only these episodes, such as model=gpt; as for analyze, and may be repeated",
    )
    parser.add_argument(
        "--redo", action="store_true", help="play finished ones again, and keep their journals"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="KEY=VALUE, such as samples=5, 'models=[gemini]' or budget.max_cost_usd=50",
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.sweep.starting import resume_run

    ended = resume_run(args.directory, args.config, args.overrides, args.where, args.redo, args.dry_run)
    return FINISHED if ended.finished else UNFINISHED
