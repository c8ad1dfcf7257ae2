"""How much containment this machine allows."""

import functools
import logging
import tempfile
from pathlib import Path

from kernelsweep.evaluator.isolation.command import start_confined
from kernelsweep.evaluator.isolation.policy import Policy

_REMEDY = (
    "Allow unprivileged user namespaces (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0), "
    "or run in a machine or container that holds nothing of value."
)


@functools.cache
def containment_level() -> str:
    """The layers in force, such as "namespaces+landlock+seccomp", or "limits" when there is none."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        start_confined(["true"], Policy(Path(scratch)), 60) as child,
    ):
        return child.containment


def weakness(level: str) -> str | None:
    """What generated code can still do at this level, and the remedy. None when it is fully contained."""
    layers = level.split("+")
    if "namespaces" in layers:
        return None
    gaps = ["see other processes", "change the permissions of your files"]
    if "landlock" not in layers:
        gaps = ["read and write your files", "read and signal your other processes"]
    if "seccomp" not in layers:
        gaps.append("use the network")
    return f"Containment is partial ({level}): generated code can {', and '.join(gaps)}. {_REMEDY}"


@functools.cache
def warn_if_weak() -> None:
    """Warns once. Call it in the process whose output the user sees."""
    if message := weakness(containment_level()):
        logging.getLogger("kernelsweep").warning(message)
