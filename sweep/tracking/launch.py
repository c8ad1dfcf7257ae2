"""Starts a follower for each tracker. Each is a process of its own, so no tracker can hold up a sweep."""

import contextlib
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from kernelsweep.sweep.store.directory import RunDirectory

FOLDER = "tracking"  # in the run directory
FINISH_S = 45.0  # what a tracker gets, once the sweep has ended, to take the last results

Notify = Callable[[str], None]


@contextlib.contextmanager
def tracking(run: RunDirectory, notify: Notify) -> Iterator[None]:
    """The run's tables must exist on entry, and be up to date on exit."""
    followers = {name: _start(run, name, notify) for name in run.plan.config.track.chosen()}
    try:
        yield
    finally:
        for process, _ in followers.values():
            assert process.stdin
            process.stdin.close()
    for name, (process, relay) in followers.items():
        failed = process.wait()
        relay.join()
        if failed:
            again = f"kernelsweep resume {shlex.quote(str(run.path))}"
            notify(f"{name} lacks some results (see {run.path / FOLDER / name}.log). To send them: {again}")


def _start(run: RunDirectory, name: str, notify: Notify) -> tuple["subprocess.Popen[str]", threading.Thread]:
    (run.path / FOLDER).mkdir(exist_ok=True)
    with (run.path / FOLDER / f"{name}.log").open("ab") as log:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "kernelsweep.sweep.tracking.follower",
                str(run.path.resolve()),
                name,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # Ctrl-C is for the sweep
        )

    def relay() -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                notify(f"Logging to {name} failed, and the sweep goes on. {line.strip()}")

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    return process, thread
