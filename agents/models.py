"""From a model's settings to a model, and the checks that come before a sweep. litellm is imported late."""

from dataclasses import replace

from kernelsweep.agents.events import Message
from kernelsweep.agents.keys import missing_key, read_key
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.prices import episode_cost_bound, is_priced
from kernelsweep.agents.protocols import Model, OpenGate, ProviderError
from kernelsweep.agents.retry import request_reply
from kernelsweep.agents.tools import SUBMIT

__all__ = ["create_model", "episode_cost_bound", "is_priced", "missing_key", "probe", "read_key"]

PROBE_PROMPT = "This is a connection test. Reply with the word OK."
_PROBE_TIMEOUT_S = 120.0
_PROBE_RETRIES = 3
_PROBE_TOKENS = 16


def create_model(settings: ModelSettings, key: str | None = None) -> Model:
    """One serves any number of episodes at once. Without a key, it comes from this process's environment."""
    if settings.scripted:
        from kernelsweep.agents.scripted import ScriptedModel

        return ScriptedModel(settings)
    from kernelsweep.agents.client import LiteLLMModel

    return LiteLLMModel(settings, key or read_key(settings))


async def probe(settings: ModelSettings) -> ProviderError | None:
    """One tiny request with the model's own parameters and a tool, so that it fails as an episode would."""
    if settings.scripted:
        return None
    if missing := missing_key(settings):
        return ProviderError("auth", missing)
    thinks = settings.reasoning_effort or "thinking" in settings.params  # its budget must fit in max_tokens
    brief = replace(
        settings,
        max_tokens=settings.max_tokens or (None if thinks else _PROBE_TOKENS),
        timeout_s=min(settings.timeout_s, _PROBE_TIMEOUT_S),
        max_retries=min(settings.max_retries, _PROBE_RETRIES),
    )
    model = create_model(brief)
    messages: list[Message] = [{"role": "user", "content": PROBE_PROMPT}]
    try:
        await request_reply(model, OpenGate(), messages, [SUBMIT.schema()] if model.tool_calling else [])
    except ProviderError as error:
        if error.cause == "request" and "output limit was reached" in str(error):
            return None  # how OpenAI's reasoning models say that the probe's few tokens were used up
        where = f"{settings.id} at {settings.api_base}" if settings.api_base else settings.id
        advice = " Check that the server is running and reachable." if error.cause == "provider" else ""
        return ProviderError(error.cause, f"{where}: {error}{advice}")
    return None
