"""Independent attempts with no feedback."""

from pydantic import PositiveInt

from kernelsweep.agents.context import Context
from kernelsweep.agents.strategies.strategy import Strategy


class BestOfN(Strategy):
    n: PositiveInt | None = None  # left out, one for each turn

    async def run(self, context: Context) -> None:
        await context.parallel(Context.propose, [context.start] * self.at_once(context.turns_left))

    def at_once(self, max_turns: int) -> int:
        return min(self.n or max_turns, max_turns)
