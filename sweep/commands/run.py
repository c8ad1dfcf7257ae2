"""`kernelsweep run`: plan a sweep, freeze it in a new run directory, and play it."""

import argparse

from kernelsweep.sweep.errors import FINISHED, UNFINISHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a folder that holds config.yaml")
    parser.add_argument("--dry-run", action="store_true", help="print the plan and a bound on its cost")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="KEY=VALUE, such as run_dir=DIR, samples=3, 'models=[claude,openai/gpt-5.2]', "
        "'variants=[popcorn,original]', problems.paths=DIR or budget.max_cost_usd=20",
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.sweep.dry_run import print_plan
    from kernelsweep.sweep.starting import plan_run, start_run

    if args.dry_run:
        plan = plan_run(args.config, args.overrides)
        print_plan(plan, plan.episodes)
        return FINISHED
    return FINISHED if start_run(args.config, args.overrides).finished else UNFINISHED
