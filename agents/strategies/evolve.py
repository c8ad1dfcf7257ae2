"""A population that is kept fast and varied. A child has one parent, and is shown a very different kernel."""

import functools

from pydantic import NonNegativeFloat, PositiveInt

from kernelsweep.agents.context import Context
from kernelsweep.agents.kernels import Kernel, fastest_first
from kernelsweep.agents.strategies.strategy import Strategy


class Evolve(Strategy):
    population: PositiveInt = 8
    children: PositiveInt = 4  # in a generation
    variety: NonNegativeFloat = 0.5  # what being wholly different is worth, where being the fastest is 1

    async def run(self, context: Context) -> None:
        population: list[Kernel] = [context.start] if context.start else []
        while True:
            born = await context.parallel(_breed, [population] * self.at_once(context.turns_left or 1))
            population = self._survivors([*filter(None, born), *population])

    def at_once(self, max_turns: int) -> int:
        return min(self.children, max_turns)

    def _survivors(self, kernels: list[Kernel]) -> list[Kernel]:
        """The fastest, and then one by one the best in speed and in distance from those already chosen."""
        ranked = fastest_first(kernels)
        waiting = [kernel for kernel in ranked if kernel.correct] or ranked  # until one is, repair failures
        top_speed = max((kernel.speedup or 0.0 for kernel in waiting), default=0.0) or 1.0
        nearest = {kernel.id: 1.0 for kernel in waiting}
        chosen: list[Kernel] = []
        while waiting and len(chosen) < self.population:
            chosen.append(
                max(waiting, key=lambda k: (k.speedup or 0) / top_speed + self.variety * nearest[k.id])
            )
            waiting = [kernel for kernel in waiting if kernel is not chosen[-1]]
            for kernel in waiting:
                nearest[kernel.id] = min(nearest[kernel.id], _distance(kernel, chosen[-1]))
        return chosen


async def _breed(context: Context, population: list[Kernel]) -> Kernel | None:
    if not population:
        return await context.propose()
    (parent,) = context.random.choices(population, [1 / rank for rank in range(1, len(population) + 1)])
    others = [kernel for kernel in population if kernel is not parent and kernel.correct]
    other = max(others, key=functools.partial(_distance, parent), default=None)
    return await context.propose(parent, other)


def _distance(first: Kernel, second: Kernel) -> float:
    """The share of their lines that only one of them has."""
    ours, theirs = _lines(first.code), _lines(second.code)
    return 1 - len(ours & theirs) / len(ours | theirs)


@functools.lru_cache(maxsize=256)
def _lines(code: str) -> frozenset[str]:
    return frozenset(line.strip() for line in code.split("\n"))
