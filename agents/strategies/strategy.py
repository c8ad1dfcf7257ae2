"""What a strategy is."""

from typing import TYPE_CHECKING

from kernelsweep.agents.strategy_options import StrategyOptions

if TYPE_CHECKING:
    from kernelsweep.agents.context import Context


class Strategy(StrategyOptions):
    """How an episode spends its budget. A subclass's fields are its options, and each needs a default.

    It may also set `submit`, and override `tools` and `at_once`.
    """

    async def run(self, context: "Context") -> None:
        """Plays one episode. It is stopped when the budget is spent, so it may loop for ever.

        To resume, it is run again and answered from the journal. So it must decide by its options and the
        context alone: no clock, no file, and no randomness but `context.random`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define run()")
