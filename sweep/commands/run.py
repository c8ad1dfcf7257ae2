"""`kernelsweep run`: plan a sweep, freeze it in a new run directory, and play it."""

import argparse
import itertools
import time
from pathlib import Path

from kernelsweep.sweep.errors import FINISHED

_REAL_MODEL = """
Only the replies were scripted: Ray, the builds, the checks and the timings were real. To run a real model:
  export ANTHROPIC_API_KEY=...; kernelsweep run 'models=[claude]'
  kernelsweep run 'models=[PROVIDER/MODEL]'    # any litellm id; --dry-run bounds the cost first"""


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
    from kernelsweep.sweep.cluster.connection import device_type
    from kernelsweep.sweep.config.compose import config_file, new_config
    from kernelsweep.sweep.plan import make_plan
    from kernelsweep.sweep.store.directory import create_run, refuse_existing

    file = config_file(args.config) if args.config else None
    plan = make_plan(new_config(file, args.overrides, device_type))
    plan.config_dir = str(file.parent) if file else None
    if args.dry_run:
        from kernelsweep.sweep.dry_run import print_plan

        print_plan(plan, plan.episodes)
        return FINISHED

    from kernelsweep.sweep.driver.launch import launch
    from kernelsweep.sweep.driver.preflight import require_runnable

    folder = Path(plan.config.run_dir) if plan.config.run_dir else _fresh_folder()
    plan.config.run_dir = None  # a run directory may be moved
    refuse_existing(folder)
    require_runnable(plan.config, plan.episodes)
    with create_run(folder, plan) as directory:
        code = launch(directory)
    if code == FINISHED and all(model.scripted for model in plan.config.models.values()):
        print(_REAL_MODEL)
    return code


def _fresh_folder() -> Path:
    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    names = (f"{stamp}_{number}" if number > 1 else stamp for number in itertools.count(1))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())
