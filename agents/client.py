"""A real model, through litellm."""

import asyncio
import copy
import uuid
from collections.abc import Sequence
from typing import Any

from kernelsweep.agents import catalog, keys
from kernelsweep.agents.events import Message, Reply
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.offline_litellm import litellm
from kernelsweep.agents.prices import configured_cost
from kernelsweep.agents.protocols import ProviderError
from kernelsweep.agents.provider_errors import classify

# Claude caches only up to a mark. One after the task serves every sample, one at the end the next turn.
_CACHE_MARKS = [{"location": "message", "index": 1}, {"location": "message", "index": -1}]


class LiteLLMModel:
    def __init__(self, settings: ModelSettings, key: str | None) -> None:
        self.settings = settings
        self.tool_calling = (
            catalog.calls_tools(settings) if settings.tool_calling is None else settings.tool_calling
        )
        self._key = key
        self._secrets = [key] if key else []

    async def complete(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> Reply:
        # litellm edits what it is given, and the journal's messages must stay as they are.
        request = copy.deepcopy(self._request(messages, tools))
        try:
            # litellm's timeout is for each read, so a server that trickles bytes would never trip it.
            async with asyncio.timeout(self.settings.timeout_s):
                response = await litellm.acompletion(**request)
        except TimeoutError:
            failure = ProviderError("provider", f"No reply within timeout_s, {self.settings.timeout_s:g} s.")
        except Exception as error:
            failure = classify(error, [*self._secrets, *keys.secrets_in_environment()])
        else:
            return self._reply(response)
        raise failure  # outside the handler, so that no traceback leads to an exception that quotes the key

    def _request(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
        settings = self.settings
        marks = settings.prompt_caching and "claude" in settings.id.lower() and len(messages) > 1
        optional = {
            "tools": list(tools) or None,
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens,
            "reasoning_effort": settings.reasoning_effort,
            "api_base": settings.api_base,
            "api_key": "none" if keys.keyless(settings) else self._key,
            "cache_control_injection_points": _CACHE_MARKS if marks else None,
        }
        return {
            **{name: value for name, value in optional.items() if value is not None},
            **settings.params,
            "model": settings.id,
            "messages": list(messages),
            "timeout": settings.timeout_s,
            "num_retries": 0,
            "max_retries": 0,
        }

    def _reply(self, response: Any) -> Reply:
        if not response.choices:
            raise ProviderError("provider", "The provider answered with no message.")
        choice = response.choices[0]
        native = (getattr(choice, "provider_specific_fields", None) or {}).get("native_finish_reason")
        if "error" in (choice.finish_reason, native):
            raise ProviderError("provider", "The provider failed part way through its reply.")
        message = keys.scrub(choice.message.model_dump(exclude_none=True, warnings=False), self._secrets)
        _complete_calls(message)
        return Reply(message=message, finish_reason=choice.finish_reason, **self._usage(response))

    def _usage(self, response: Any) -> dict[str, Any]:
        usage = getattr(response, "usage", None)
        if not usage or not usage.prompt_tokens:  # litellm fills in zeros where a server reports nothing
            return {}
        cached = getattr(usage.prompt_tokens_details, "cached_tokens", None)
        cost = configured_cost(self.settings, usage.prompt_tokens, cached or 0, usage.completion_tokens)
        if cost is None:
            cost = response._hidden_params.get("response_cost") or None  # some unknown models get a zero
        return {
            "tokens_in": usage.prompt_tokens,
            "tokens_out": usage.completion_tokens,
            "tokens_cached": cached,
            "tokens_reasoning": getattr(usage.completion_tokens_details, "reasoning_tokens", None),
            "cost_usd": cost,
        }


def _complete_calls(message: Message) -> None:
    """Some servers leave out a call's id, name or arguments, or give every call the same id."""
    seen = {None, ""}
    for call in message.get("tool_calls") or ():
        if call.get("id") in seen:
            call["id"] = uuid.uuid4().hex[:9]
        seen.add(call["id"])
        call["function"] = {"name": "", "arguments": "", **call.get("function", {})}
