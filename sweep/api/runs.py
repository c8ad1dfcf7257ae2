"""`kernelsweep.run` and `kernelsweep.resume`.

The driver has a process of its own. It takes over signals, Hydra's global state and Ray, and the caller
may be a notebook, a thread, or a program that uses Hydra or Ray itself.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kernelsweep
from kernelsweep.evaluator.isolation.lifetime import die_with_parent
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.sweep.errors import UsageError
from kernelsweep.sweep.result import Run

StrPath = str | os.PathLike[str]


def run(config: StrPath | None = None, *overrides: str, run_dir: StrPath | None = None) -> Run:
    """As `kernelsweep run --config CONFIG OVERRIDE ...` does. A bad config raises ValueError."""
    words = list(overrides)
    if isinstance(config, str) and "=" in config and not os.path.exists(config):
        words.insert(0, config)
        config = None
    if run_dir is not None:
        words.append(f"run_dir={os.path.abspath(os.path.expanduser(run_dir))}")
    return _drive("start_run", config=config, overrides=words)


def resume(
    run_dir: StrPath,
    *overrides: str,
    config: StrPath | None = None,
    where: str | Sequence[str] = (),
    redo: bool = False,
) -> Run:
    """Goes on with a sweep, as `kernelsweep resume` does."""
    conditions = [where] if isinstance(where, str) else list(where)
    return _drive(
        "resume_run", folder=run_dir, config=config, overrides=overrides, where=conditions, redo=redo
    )


def _drive(function: str, **arguments: Any) -> Run:
    path = [str(Path(kernelsweep.__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.NamedTemporaryFile() as answer:
        order = json.dumps([os.getpid(), answer.name, function, arguments], default=os.fspath)
        sys.stdout.flush()
        # In a process group of its own, the driver gets each Ctrl-C once, from us, and not the terminal's.
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdin=subprocess.PIPE,
            process_group=0,
        )
        try:
            driver.communicate(order.encode())
        except KeyboardInterrupt:
            driver.send_signal(signal.SIGINT)
            driver.wait()
            raise
        if not (written := answer.read()):
            raise HarnessError(f"the sweep's driver ended with exit code {driver.returncode}")
    result = json.loads(written)
    if "refusal" in result:
        raise ValueError(result["refusal"])
    if "fault" in result:
        raise HarnessError(result["fault"])
    return Run(Path(result["path"]), result["stop_reason"])


def _main(parent_pid: int, answer: str, function: str, arguments: dict[str, Any]) -> None:
    from kernelsweep.sweep import starting

    die_with_parent(parent_pid)
    try:
        ended: Run = getattr(starting, function)(**arguments)
        result = {"path": str(ended.path.absolute()), "stop_reason": ended.stop_reason}
    except UsageError as error:
        result = {"refusal": str(error)}
    except (HarnessError, OSError) as error:
        result = {"fault": str(error)}
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _main(*json.load(sys.stdin))
