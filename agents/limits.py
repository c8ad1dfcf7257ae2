"""How much of an episode is left."""

from dataclasses import dataclass

from kernelsweep.agents.events import StopReason
from kernelsweep.agents.outcome import Effort
from kernelsweep.agents.settings import AgentSettings

WARN_AT_TURNS = 2
WARN_AT_TOOL_CALLS = 3
WARN_AT_SHARE = 0.75


@dataclass(frozen=True)
class Allowance:
    turns: int
    tool_calls: int
    shares: dict[StopReason, float]  # of each budget that is set, the part that is spent

    @property
    def exhausted(self) -> StopReason | None:
        if self.tool_calls <= 0:
            return "tool_calls"
        return "turns" if self.turns <= 0 else self._past(1.0)

    @property
    def nearly_spent(self) -> StopReason | None:
        return self._past(WARN_AT_SHARE)

    @property
    def low(self) -> bool:
        return self.turns <= WARN_AT_TURNS or self.tool_calls <= WARN_AT_TOOL_CALLS or bool(self.nearly_spent)

    def _past(self, share: float) -> StopReason | None:
        return next((budget for budget, spent in self.shares.items() if spent >= share), None)


def allowance(settings: AgentSettings, turns: list[Effort]) -> Allowance:
    """Budgets add up turn by turn, so that one reply of unknown cost does not hide the others'."""
    budgets: dict[StopReason, tuple[float, float | None]] = {
        "cost": (sum(turn.cost_usd or 0 for turn in turns), settings.max_episode_cost_usd),
        "tokens": (sum((t.tokens_in or 0) + (t.tokens_out or 0) for t in turns), settings.max_episode_tokens),
        # Waiting for a GPU, a compiler slot or a rate limit is not the model's doing.
        "time": (sum(turn.llm_s + turn.build_s + turn.gpu_s for turn in turns), settings.max_episode_s),
    }
    return Allowance(
        turns=settings.max_turns - len(turns),
        tool_calls=settings.max_tool_calls - sum(turn.tool_calls for turn in turns),
        shares={name: spent / cap for name, (spent, cap) in budgets.items() if cap},
    )
