"""A runner's process as the judge sees it: asked things, and not simply believed."""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelsweep.evaluator.build.cache import weights_cache
from kernelsweep.evaluator.build.causes import death_cause
from kernelsweep.evaluator.isolation.channel import ChannelClosed, ChannelGarbled
from kernelsweep.evaluator.isolation.forkserver import Child
from kernelsweep.evaluator.isolation.policy import Policy
from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.device import DeviceInfo
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Failure, Status
from kernelsweep.evaluator.transfer.messages import Observation, RunnerReply

_START_TIMEOUT_S = 120
_WHOLE_LIFE = 5  # times `timeout_s`, which bounds each call
_OUTPUT_SHOWN = 1500

# Forgeries that several places can find. Each continues "It ...".
IMPOSSIBLE_OUTPUT = "described an output that cannot exist"
MISSING_OUTPUT = "left outputs out of its reply"
OWN_REPLY = "sent the harness a reply of its own making"


class RunnerFailed(Exception):
    def __init__(self, status: Status, cause: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(status, cause, message)


class RunnerKilled(RunnerFailed):
    """By a signal that an operator or the kernel may have sent."""


class RunnerOutOfMemory(RunnerFailed):
    """On the device, some of which the judge holds."""


class LateBuild(Exception):
    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request


def runner_policy(info: DeviceInfo, settings: EvalSettings, scratch: Path) -> Policy:
    """Makes the folders that it names."""
    scratch.mkdir()
    environment = {
        "OMP_NUM_THREADS": str(settings.cpu_threads),
        # A context then starts and ends a quarter sooner. Streams keep their eight queues for kernels.
        "CUDA_DEVICE_MAX_COPY_CONNECTIONS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    draws = weights_cache().path("")
    with contextlib.suppress(OSError):  # it can be allowed only if it is there
        draws.mkdir(parents=True, exist_ok=True)
    memory = int(settings.memory_limit_gb * 2**30)
    return Policy(scratch, [draws], env=environment, gpu=info.kind.is_gpu, memory_bytes=memory)


class RunnerHandle:
    def __init__(self, child: Child, info: DeviceInfo, scratch: Path, compiling: bool) -> None:
        """Returns once it is ready. No untrusted code has run yet, so a failure here is ours."""
        self.scratch, self._child = scratch, child
        self.observed: dict[Observation, str] = {}
        self._spent_s, self._holds_a_card = 0.0, info.kind.is_gpu
        self._fds: list[int] = []
        self.containment = self._child.containment
        facts = {"device": info.type, "cache_bytes": info.cache_bytes, "arch": info.arch}
        try:
            self.ask("start", _START_TIMEOUT_S, compiling=compiling, **facts)
            self._fds = self._child.channel.take_fds()
        except (RunnerFailed, HarnessError) as error:
            self.discard()
            raise HarnessError(f"a runner could not start: {error}") from error
        self.renew()

    @property
    def running(self) -> bool:
        return self._child.running

    @property
    def pid(self) -> int:
        return self._child.pid

    def read_memory(self, address: int, into: memoryview) -> None:
        """On a CPU, through a descriptor that it opened before any untrusted code ran."""
        while into:
            try:
                count = os.preadv(self._fds[0], [into], address)
            except (OSError, OverflowError):
                raise self.forgery(IMPOSSIBLE_OUTPUT) from None
            if not count:  # a bad address is an error, and only a dead process has nothing to read
                raise self.death()
            address, into = address + count, into[count:]

    def ask(
        self, method: str, timeout_s: float, fds: Sequence[int] = (), /, **arguments: object
    ) -> RunnerReply:
        if self._spent_s > _WHOLE_LIFE * timeout_s:
            raise RunnerFailed("timeout", "run", f"Its calls took over {_WHOLE_LIFE * timeout_s:g} s in all.")
        self.tell(method, fds, **arguments)
        if self._holds_a_card:
            self._child.channel.stay_awake()
        return self.hear(timeout_s)

    def tell(self, method: str, fds: Sequence[int] = (), /, **arguments: object) -> None:
        self._nonce = secrets.token_hex(8)
        self._send({"method": method, "nonce": self._nonce, **arguments}, fds)

    def nudge(self) -> None:
        """Lets a runner go on that is waiting in the middle of a request."""
        self._send({})

    def has_spoken(self, timeout_s: float) -> bool:
        """Waits for the first sign of a reply, or of its death."""
        started = time.monotonic()
        spoken = self._child.channel.is_readable(timeout_s)
        self._spent_s += time.monotonic() - started
        return spoken

    def hear(self, timeout_s: float) -> RunnerReply:
        started = time.monotonic()
        reply = self._receive(timeout_s)
        self._spent_s += time.monotonic() - started
        return reply

    def renew(self) -> None:
        """The limit on all its calls together starts again."""
        self._spent_s = 0.0

    def kill(self) -> None:
        self._child.kill()

    def stop(self) -> None:
        """Returns once it is gone, with all that it started."""
        self._child.stop()

    def discard(self) -> None:
        self.stop()
        while self._fds:
            os.close(self._fds.pop())
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _send(self, message: dict[str, Any], fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ChannelClosed, TimeoutError):  # the reply, or its absence, says more
            self._child.channel.send(message, fds)

    def _receive(self, timeout_s: float) -> RunnerReply:
        try:
            reply = RunnerReply.model_validate(self._child.channel.receive(timeout_s))
        except TimeoutError:
            raise RunnerFailed("timeout", "run", f"It did not return within {timeout_s:g} s.") from None
        except ChannelClosed:
            raise self.death() from None
        except (ChannelGarbled, ValidationError):
            raise self.forgery("wrote to the harness's channel") from None
        if reply.nonce != self._nonce:
            raise self.forgery(OWN_REPLY)
        self.observed |= {name: text[:300] for name, text in reply.observed.items()}
        if reply.late_request is not None:
            raise LateBuild(reply.late_request)
        if raised := reply.raised:
            kind = RunnerOutOfMemory if raised.device_full else RunnerFailed
            raise kind(raised.status, raised.cause, raised.text[-8000:])
        return reply

    def forgery(self, what: str) -> RunnerFailed:
        self.observed["tampering"] = what
        return RunnerFailed("rejected", "tampering", f"It {what}.")

    def death(self) -> Exception:
        ending = self._child.cause_of_death()
        if ending.lost:
            return HarnessError("a runner's warden was killed")
        printed = ending.output.strip()[-_OUTPUT_SHOWN:]
        message = f"The process {ending.describe()}." + (f" Its last output:\n{printed}" if printed else "")
        return (RunnerKilled if ending.killed else RunnerFailed)("crashed", death_cause(ending), message)
