"""Why an outside agent could not play, found before a sweep starts."""

from kernelsweep.agents.model_settings import ModelSettings, outside_agent
from kernelsweep.agents.outside.process import require_namespaces
from kernelsweep.agents.outside.programs import program_of
from kernelsweep.agents.settings import AgentSettings
from kernelsweep.evaluator.records.base import HarnessError


def obstacle(model: ModelSettings, variant: AgentSettings, plays_here: bool) -> str | None:
    if model.agent is None:
        return None
    if variant.strategy_name != "agent":
        return (
            f"an outside agent has a strategy of its own, so it cannot play {variant.strategy_name}; "
            "list the variants that it plays in its `variants`"
        )
    try:
        if plays_here:
            program_of(outside_agent(model.agent), model.id, {})
            require_namespaces()
    except HarnessError as error:
        return str(error)
    return None
