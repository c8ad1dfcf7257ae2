"""What `run` and `resume` share: from an open run directory to an exit code."""

import asyncio
import shlex
import signal
from collections.abc import Sequence

from rich.console import Console

from kernelsweep.evaluator.isolation.level import warn_if_weak
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.sweep.cluster.connection import connected
from kernelsweep.sweep.driver.display import Display, plain_console
from kernelsweep.sweep.errors import FINISHED, UNFINISHED
from kernelsweep.sweep.plan import Episode, Plan
from kernelsweep.sweep.standing import trouble_lines
from kernelsweep.sweep.store.directory import RunDirectory
from kernelsweep.sweep.store.state import RunState, dump_state, read_state, write_state
from kernelsweep.sweep.wording import printable


def unfinished(plan: Plan, state: RunState) -> list[Episode]:
    """A model's failures are finished, and never played again."""
    known = state.standings
    return [e for e in plan.episodes if e.episode_id not in known or not known[e.episode_id].finished]


def launch(run: RunDirectory) -> int:
    console, state = plain_console(), read_state(run)
    state.stop_reason, state.paused = None, {}
    todo = unfinished(run.plan, state)
    console.print(printable(f"{len(todo)} of {len(run.plan.episodes)} episodes to play in {run.path}"))
    _stop_on_signals()
    try:
        if todo:
            _play(run, state, todo, console)
        else:
            run.tables().repair()
            write_state(run, dump_state(state))
    except KeyboardInterrupt:
        state.stop_reason = state.stop_reason or "interrupted"
    except HarnessError as error:
        state.stop_reason = str(error)
    except OSError as error:
        state.stop_reason = state.stop_reason or f"{error.filename or run.path}: {error.strerror or error}"
    else:
        if any(standing.finished for standing in state.standings.values()):
            _summarise(run, console)
        state.stop_reason = None if state.finished else state.stop_reason
    for line in trouble_lines(run.plan, state):
        console.print(printable(line))
    place = shlex.quote(str(run.path))
    if state.stop_reason is None:
        console.print(f"\nFinished. For a report: kernelsweep report {place} -o report")
        return FINISHED
    higher = " budget.KEY=HIGHER" if "budget." in state.stop_reason else ""
    console.print(
        printable(f"\nUnfinished: {state.stop_reason}\nTo go on: kernelsweep resume {place}{higher}")
    )
    return UNFINISHED


def _play(run: RunDirectory, state: RunState, todo: Sequence[Episode], console: Console) -> None:
    config = run.plan.config
    if not config.cluster.address:
        warn_if_weak()
    run.tables().repair()  # so that there is a row for each episode, even if Ray never starts
    with connected(config.cluster.address, any(v.device_type == "cuda" for v in config.variants.values())):
        _stop_on_signals()  # Ray has put its own in place
        from kernelsweep.sweep.driver.sweep import Sweep

        with Display(console, state, len(todo)) as display:
            sweep = Sweep(run, state, todo, display)
            sweep.recorder.open()
            try:
                asyncio.run(sweep.play())
            finally:
                # Leaving takes a second or two, and cutting it short would gain nothing.
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, signal.SIG_IGN)
                sweep.recorder.close()


def _stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _summarise(run: RunDirectory, console: Console) -> None:
    from kernelsweep.analysis.summary import print_summary

    console.print()
    print_summary(run.path, Console())
