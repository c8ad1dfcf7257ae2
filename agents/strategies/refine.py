"""One conversation, in which the model measures and improves until the budget ends."""

from typing import ClassVar, Literal

from kernelsweep.agents.strategies.agent import Agent
from kernelsweep.agents.tools import resolve_tools
from kernelsweep.agents.tools.basic import SUBMIT
from kernelsweep.agents.tools.measure import MEASURE


class Refine(Agent):
    """An agent that can always measure, and cannot stop early."""

    submit: ClassVar[Literal["last", "best"]] = "best"

    def tools(self, named: list[str]) -> list[str]:
        return [name for name in resolve_tools([*named, MEASURE.name]) if name != SUBMIT.name]
