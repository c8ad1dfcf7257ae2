"""Round by round, the fastest kernels so far are each improved in several ways."""

import itertools

from pydantic import PositiveInt

from kernelsweep.agents.context import Context
from kernelsweep.agents.kernels import Kernel, fastest_first
from kernelsweep.agents.strategies.strategy import Strategy


class Beam(Strategy):
    width: PositiveInt = 2  # kernels that are kept
    children: PositiveInt = 2  # of each of them, in a round

    async def run(self, context: Context) -> None:
        beam: list[Kernel] = [context.start] if context.start else []
        while True:
            # The fastest comes first, so that a round that the budget cuts short is spent on it.
            parents = itertools.islice(itertools.cycle(beam or [None]), self.at_once(context.turns_left or 1))
            born = [kernel for kernel in await context.parallel(Context.propose, parents) if kernel]
            # Failures fill the places that no correct kernel takes, the newest first, and get repaired.
            beam = fastest_first([*born, *beam])[: self.width]

    def at_once(self, max_turns: int) -> int:
        return min(self.width * self.children, max_turns)
