"""What one line of a strategy's work knows, and the keys that it gives to its turns and steps.

A branch sees what came before its fork and what it has done itself, and never its siblings' work. Forks
divide the allowance and the turn numbers beforehand, and joins merge in a fixed order. So nothing that a
strategy can see or be refused depends on which branch was quicker.
"""

import dataclasses
from dataclasses import dataclass, field

from kernelsweep.agents.events import Reply, Step, StopReason
from kernelsweep.agents.kernels import Kernel
from kernelsweep.agents.limits import Allowance


class Ended(BaseException):
    """The episode is over, or a branch's share is spent. A strategy's `except Exception` must not hide it."""

    def __init__(self, reason: StopReason, step: Step | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.step = step  # that submitted a kernel, or found the problem bad


@dataclass
class Branch:
    left: Allowance
    parent: "Branch | None" = None
    turn: int = 0  # the latest turn that this branch has seen
    next_turn: int = 1
    stride: int = 1  # the numbers in between belong to other branches
    prefix: str = "0"  # of its steps' ids
    count: int = 0  # of the ids given out under that prefix
    last_code: str | None = None  # the last one sent, even if it was not evaluated
    last_kernel: Kernel | None = None
    best: Kernel | None = None
    own_kernels: list[Kernel] = field(default_factory=list)

    @property
    def kernels(self) -> list[Kernel]:
        return (self.parent.kernels if self.parent else []) + self.own_kernels

    def next_id(self) -> str:
        self.count += 1
        return f"{self.prefix}.{self.count}"

    def add_reply(self, reply: Reply) -> None:
        self.left.add_reply(reply)
        self.turn, self.next_turn = reply.turn, reply.turn + self.stride
        self.prefix, self.count = str(reply.turn), 0

    def add_step(self, step: Step) -> None:
        self.left.add_step(step)
        self.last_code = step.kernel_code or self.last_code
        if step.kernel_code is not None and step.evaluation:
            self._add_kernel(Kernel(step.id, step.kernel_code, step.evaluation))

    def fork(self, waiting: int) -> list["Branch"]:
        """For as many of the waiting branches as may start now."""
        starting, fork_id = self.left.affordable(waiting), self.next_id()
        return [
            dataclasses.replace(
                self,
                left=self.left.share(index, waiting),
                parent=self,
                next_turn=self.next_turn + index * self.stride,
                stride=self.stride * starting,
                prefix=f"{fork_id}.{index + 1}",
                count=0,
                own_kernels=[],
            )
            for index in range(starting)
        ]

    def join(self, branches: list["Branch"]) -> None:
        self.left.take_back([branch.left for branch in branches])
        for branch in branches:
            for kernel in branch.own_kernels:
                self._add_kernel(kernel)
                self.last_code = kernel.code
        latest = max(branches, key=lambda branch: branch.turn)
        if latest.turn > self.turn:
            self.turn, self.next_turn = latest.turn, latest.turn + self.stride
            self.prefix, self.count = latest.prefix, latest.count

    def _add_kernel(self, kernel: Kernel) -> None:
        self.own_kernels.append(kernel)
        self.last_kernel = kernel
        if (kernel.speedup or 0.0) > ((self.best and self.best.speedup) or 0.0):
            self.best = kernel
