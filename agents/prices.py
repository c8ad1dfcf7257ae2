"""What tokens cost. An unknown cost is None, never zero."""

import re
from dataclasses import dataclass

from kernelsweep.agents.kernels import MAX_OUTPUT_CHARS
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.settings import AgentSettings

_CHARS_PER_TOKEN = 2.5  # low for code, so that a bound errs upwards
_PROMPT_CHARS = 12_000  # the packaged prompt and every tool's schema


@dataclass(frozen=True)
class _PricesAndLimits:
    input_usd: float  # for one token
    output_usd: float
    max_input_tokens: float
    max_output_tokens: int | None


def configured_cost(
    settings: ModelSettings, tokens_in: int, tokens_cached: int, tokens_out: int
) -> float | None:
    if settings.input_price is None or settings.output_price is None:
        return None
    cached_price = (
        settings.input_price if settings.cached_input_price is None else settings.cached_input_price
    )
    fresh = tokens_in - tokens_cached
    return (
        fresh * settings.input_price + tokens_cached * cached_price + tokens_out * settings.output_price
    ) / 1e6


def is_priced(settings: ModelSettings) -> bool:
    return settings.scripted or settings.input_price is not None or _prices_and_limits(settings) is not None


def episode_cost_bound(model: ModelSettings, agent: AgentSettings, problem_source: str) -> float | None:
    """The most that an episode can cost: every turn used, every reply and tool output at its limit, no cache.

    None if the price or the longest reply is unknown.
    """
    if model.scripted:
        return 0.0
    terms = _prices_and_limits(model)
    longest = model.max_tokens or (terms and terms.max_output_tokens)
    if not terms or not longest:
        return None
    sizes = _largest_requests(agent, problem_source, longest)
    if model.agent:  # an outside agent chooses what it sends
        if terms.max_input_tokens == float("inf"):
            return None
        sizes = [terms.max_input_tokens] * agent.max_turns
    turns = [
        min(count, terms.max_input_tokens) * terms.input_usd + longest * terms.output_usd for count in sizes
    ]
    # A cap is checked between turns, so the turns that cross it together are paid for too.
    crossing = agent.configured_strategy.at_once(agent.max_turns) * max(turns)
    bounds = [sum(turns)]
    if agent.max_episode_cost_usd:
        bounds.append(agent.max_episode_cost_usd + crossing)
    if agent.max_episode_tokens:
        bounds.append(agent.max_episode_tokens * max(terms.input_usd, terms.output_usd) + crossing)
    return min(bounds)


def _largest_requests(agent: AgentSettings, problem_source: str, longest: int) -> list[float]:
    """The tokens that each turn can be sent."""
    texts = [problem_source, agent.prompt, agent.prompt_template, agent.system_template, *agent.examples]
    start = max((len(each["code"]) for each in agent.start_kernels.values()), default=0) / _CHARS_PER_TOKEN
    output = MAX_OUTPUT_CHARS / _CHARS_PER_TOKEN
    opening = (_PROMPT_CHARS + sum(len(text or "") for text in texts)) / _CHARS_PER_TOKEN
    opening += start + output if start else 0
    if agent.offered_tools():  # one conversation: every earlier reply, and all tool output but the last
        outputs = ((agent.max_tool_calls or 1) - 1) * output
        return [opening + (turn * longest + outputs if turn else 0) for turn in range(agent.max_turns)]
    # Two kernels and what one of them measured. Through edits, each can hold all the replies before it.
    return [
        opening + (2 * (start + turn * longest) + output if turn else 0) for turn in range(agent.max_turns)
    ]


def _prices_and_limits(settings: ModelSettings) -> _PricesAndLimits | None:
    from kernelsweep.agents.catalog import entry

    known = entry(settings)
    limits = (known.get("max_input_tokens") or float("inf"), known.get("max_output_tokens"))
    if settings.input_price is not None and settings.output_price is not None:
        return _PricesAndLimits(settings.input_price / 1e6, settings.output_price / 1e6, *limits)
    # Long prompts, and writing to a cache, can cost more than the list price.
    inputs = _dearest(known, "input_cost_per_token", "cache_creation_input_token_cost")
    outputs = _dearest(known, "output_cost_per_token")
    return _PricesAndLimits(inputs, outputs, *limits) if inputs or outputs else None


def _dearest(known: dict[str, float], *names: str) -> float:
    pattern = re.compile(rf"({'|'.join(names)})(_above_\d+k_tokens)?")
    return max((price or 0.0 for name, price in known.items() if pattern.fullmatch(name)), default=0.0)
