"""A real model, through litellm."""

import asyncio
import copy
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from kernelsweep.agents import catalog, keys
from kernelsweep.agents.events import Message, Reply
from kernelsweep.agents.model_settings import ModelSettings
from kernelsweep.agents.offline_litellm import litellm
from kernelsweep.agents.prices import configured_cost
from kernelsweep.agents.protocols import ProviderError
from kernelsweep.agents.provider_errors import classify
from kernelsweep.agents.wire import sent
from kernelsweep.agents.wire.base import Json, present
from kernelsweep.agents.wire.chat import well_formed
from kernelsweep.agents.wire.exchange import Endpoint, Exchange, Streaming

# Claude caches only up to a mark. One after the task serves every sample, one at the end the next turn.
_CACHE_MARKS = [{"location": "message", "index": 1}, {"location": "message", "index": -1}]
# The reasoning travels in the journal, so a resume does not depend on what the provider has kept.
_STATELESS_REASONING = {"store": False, "include": ["reasoning.encrypted_content"]}

# By model and address, so that episodes start with what the probe has learnt.
_endpoints: defaultdict[tuple[str, str | None], Endpoint] = defaultdict(Endpoint)


class LiteLLMModel:
    def __init__(self, settings: ModelSettings, key: str | None) -> None:
        self.settings = settings
        self.tool_calling = (
            catalog.calls_tools(settings) if settings.tool_calling is None else settings.tool_calling
        )
        self._key = key
        self._secrets = [key] if key else []
        self._endpoint = (
            _endpoints[settings.id, settings.api_base] if settings.stream else Endpoint(Streaming.OFF)
        )

    async def complete(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> Reply:
        # litellm edits what it is given, and the journal's messages must stay as they are.
        request = copy.deepcopy(self._request(messages, tools))
        exchange = Exchange(self._endpoint, _estimate_usage)
        try:
            # litellm's timeout is for each read, so a server that trickles bytes would never trip it.
            async with asyncio.timeout(self.settings.timeout_s):
                with exchange.watching():
                    response = await self._ask(request, exchange)
        except TimeoutError:
            failure = ProviderError("provider", f"No reply within timeout_s, {self.settings.timeout_s:g} s.")
        except Exception as error:
            failure = classify(error, exchange, [*self._secrets, *keys.secrets_in_environment()])
        else:
            return self._reply(response, exchange)
        raise failure  # outside the handler, so that no traceback leads to an exception that quotes the key

    async def _ask(self, request: dict[str, Any], exchange: Exchange) -> Any:
        """AWS signs a request, so `wire` cannot turn it into a stream. For Claude there, litellm streams."""
        endpoint, model = self._endpoint, self.settings.id
        if not (model.startswith("bedrock/") and "claude" in model) or endpoint.streaming is Streaming.OFF:
            return await litellm.acompletion(**request)
        try:
            stream = await litellm.acompletion(**request, stream=True, stream_options={"include_usage": True})
            response = litellm.stream_chunk_builder([chunk async for chunk in stream])
        except Exception:
            if exchange.status not in (403, 404):  # streaming is a permission of its own
                raise
            response = await litellm.acompletion(**request)
            endpoint.streaming = Streaming.OFF
        return response

    def _request(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
        settings = self.settings
        marks = settings.prompt_caching and "claude" in settings.id.lower() and len(messages) > 1
        optional: dict[str, Any] = {
            "tools": list(tools) or None,
            "temperature": settings.temperature,
            "max_tokens": settings.max_tokens or catalog.default_max_tokens(settings),
            "reasoning_effort": settings.reasoning_effort,
            "api_base": settings.api_base,
            "api_key": "none" if keys.keyless(settings) else self._key,
            "cache_control_injection_points": _CACHE_MARKS if marks else None,
        }
        if "/responses/" in settings.id:
            # That API makes a schema strict unless told not to, and every argument is then required.
            loose = [{**tool, "function": {"strict": False, **tool["function"]}} for tool in tools]
            optional["tools"] = loose or None
            if settings.reasoning_effort or catalog.entry(settings).get("supports_reasoning"):
                optional |= _STATELESS_REASONING
        return {
            **present(optional),
            **settings.params,
            "model": settings.id,
            "messages": list(messages),
            "timeout": settings.timeout_s,
            "num_retries": 0,
            "max_retries": 0,
        }

    def _reply(self, response: Any, exchange: Exchange) -> Reply:
        if not response.choices:
            raise ProviderError("provider", "The provider answered with no message.")
        choice = response.choices[0]
        native = (getattr(choice, "provider_specific_fields", None) or {}).get("native_finish_reason")
        if exchange.ending == "abort" or (not exchange.ending and str(native).lower() == "error"):
            raise ProviderError("provider", "The provider failed part way through its reply.")
        message = well_formed(
            choice.message.model_dump(exclude_none=True, warnings=False) | exchange.own_fields
        )
        reason = exchange.ending or ("refusal" if choice.finish_reason == "content_filter" else None)
        if reason:
            message.pop("tool_calls", None)
            message["content"] = message.get("content") or message.get("refusal") or ""
        return Reply(
            message=keys.scrub(message, self._secrets),
            finish_reason=reason or choice.finish_reason,
            reasoning_effort=sent.reasoning_effort(exchange.sent, self.settings.reasoning_effort),
            max_tokens=sent.max_tokens(exchange.sent),
            **self._usage(response),
        )

    def _usage(self, response: Any) -> dict[str, Any]:
        usage = getattr(response, "usage", None)
        if not usage or not usage.prompt_tokens:  # litellm fills in zeros where a server reports nothing
            return {}
        cached = getattr(usage.prompt_tokens_details, "cached_tokens", None)
        cost = configured_cost(self.settings, usage.prompt_tokens, cached or 0, usage.completion_tokens)
        if cost is None:
            listed = response.hidden_params.get("response_cost")  # some unknown models get a zero
            cost = listed if listed and 0 < listed < math.inf else None
        return {
            "tokens_in": usage.prompt_tokens,
            "tokens_out": usage.completion_tokens,
            "tokens_cached": cached,
            "tokens_reasoning": getattr(usage.completion_tokens_details, "reasoning_tokens", None),
            "cost_usd": cost,
        }


def _estimate_usage(request: Json, answer: Json) -> Json:
    """With litellm's own tokenizer. Left unknown, one such turn would hide an episode's whole cost."""
    texts = ([request.get("messages"), request.get("tools")], answer["choices"][0]["message"])
    tokens_in, tokens_out = (litellm.token_counter(text=json.dumps(text)) for text in texts)
    return {
        "prompt_tokens": tokens_in,
        "completion_tokens": tokens_out,
        "total_tokens": tokens_in + tokens_out,
    }
