"""Runs a program, such as a compiler, on untrusted input."""

from collections.abc import Sequence
from pathlib import Path

from kernelsweep.evaluator.isolation.forkserver import Child, ForkServer
from kernelsweep.evaluator.isolation.policy import Exit, Policy
from kernelsweep.evaluator.records.base import HarnessError

# A program needs no torch, and a small server starts and forks much faster.
_server = ForkServer(preload=())


def start_confined(
    argv: Sequence[str | Path], policy: Policy, timeout_s: float, cwd: Path | None = None
) -> Child:
    return _server.execute(argv, policy, timeout_s, cwd)


def run_confined(
    argv: Sequence[str | Path], policy: Policy, timeout_s: float, cwd: Path | None = None
) -> Exit:
    """A program that cannot be found exits with code 127, as in a shell."""
    ended = start_confined(argv, policy, timeout_s, cwd).wait()
    if ended.lost:
        raise HarnessError(f"{argv[0]} was killed from outside")
    return ended
