"""`kernelsweep resume`: go on from the journals, and take in whatever the overrides add."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from kernelsweep.sweep.errors import FINISHED, UsageError

if TYPE_CHECKING:
    from kernelsweep.sweep.plan import Plan
    from kernelsweep.sweep.store.state import RunState


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a run directory")
    parser.add_argument("--config", metavar="FILE", help="add the models, problems and variants of this file")
    parser.add_argument("--dry-run", action="store_true", help="print what is left and a bound on its cost")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="KEY=VALUE, such as samples=5, 'models=[gemini]' or budget.max_cost_usd=50",
    )


def run(args: argparse.Namespace) -> int:
    from kernelsweep.sweep.driver.launch import launch, unfinished
    from kernelsweep.sweep.driver.preflight import require_runnable
    from kernelsweep.sweep.dry_run import print_plan
    from kernelsweep.sweep.extend import refuse_other_prompts
    from kernelsweep.sweep.store.directory import RunDirectory, open_run
    from kernelsweep.sweep.store.state import read_state

    opened = nullcontext(RunDirectory(args.directory)) if args.dry_run else open_run(args.directory)
    with opened as directory:
        if any(model.id.startswith("imported/") for model in directory.plan.config.models.values()):
            raise UsageError(
                f"{directory.path} was imported, so it has no model to ask; use `kernelsweep regrade`"
            )
        state = read_state(directory)
        plan = _changed(directory.plan, state, args) if args.overrides or args.config else directory.plan
        todo = unfinished(plan, state)
        if args.dry_run:
            print_plan(plan, todo)
            return FINISHED
        if todo:
            refuse_other_prompts(plan)
            require_runnable(plan.config, todo)
        if plan is not directory.plan:
            directory.replan(plan)
        return launch(directory)


def _changed(old: "Plan", state: "RunState", args: argparse.Namespace) -> "Plan":
    from kernelsweep.sweep.cluster.connection import device_type
    from kernelsweep.sweep.config.compose import config_file, resumed_config
    from kernelsweep.sweep.extend import extend_plan

    if any(word.startswith("run_dir=") for word in args.overrides):
        raise UsageError("run_dir cannot be changed; move the directory instead")
    file = config_file(args.config) if args.config else None
    folder = Path(old.config_dir) if old.config_dir else None
    config = resumed_config(old.config, folder, file, args.overrides, device_type)
    config.run_dir = None
    # The same paths, named again, may hold more files by now.
    named = file is not None or any(word.lstrip("+").startswith("problems") for word in args.overrides)
    return extend_plan(old, state, config, find_problems=named or config.problems != old.config.problems)
