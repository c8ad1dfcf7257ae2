"""OpenAI's chat completions, as most providers and servers speak them."""

import json
import uuid
from typing import Any

import httpx

from kernelsweep.agents.wire.base import (
    MALFORMED_CALL,
    Json,
    WireFormat,
    arguments_text,
    as_object,
    as_objects,
    as_text,
    present,
)

# Those of OpenRouter, vLLM and SGLang, DeepSeek, and Zhipu.
_ABORTS = ("error", "abort", "insufficient_system_resource", "network_error")
_TEXTS = ("content", "reasoning", "reasoning_content", "refusal")
# Lists of blocks that are streamed in pieces, and the fields that hold a block's text.
_BLOCKS, _BLOCK_TEXTS = ("reasoning_details", "thinking_blocks"), ("text", "summary", "thinking")
# All that litellm is shown of a message: it would hide the other fields, or fail on their types.
_CORE = ("role", "content", "reasoning_content", "tool_calls")
_UNUSED = ("annotations", "audio", "function_call", "images")
_NAMES = {"id", "model", "system_fingerprint"}
_MOST_TOKENS = 2**40


class Chat(WireFormat):
    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {"role": "assistant"}
        self._choice: Json = {"index": 0, "message": self._message}
        self._calls: dict[str, Json] = {}  # the latest at each index

    def streaming(self, url: httpx.URL, body: Json) -> tuple[httpx.URL, Json]:
        return url, {"stream_options": {"include_usage": True}, **body, "stream": True}

    def add(self, event: Json) -> None:
        self.answer |= {name: value for name, value in event.items() if value and name != "choices"}
        self.answer["object"] = "chat.completion"
        for choice in as_objects(event.get("choices"))[:1]:
            self.answer["choices"] = [self._choice]
            self._choice |= {name: value for name, value in choice.items() if value and name != "delta"}
            self._add_delta(as_object(choice.get("delta")))
            self.ended = self.ended or bool(choice.get("finish_reason"))

    def _add_delta(self, delta: Json) -> None:
        message = self._message
        for name, value in present(_without_parts(delta)).items():
            if name in _TEXTS:
                message[name] = message.get(name, "") + as_text(value)
            elif name == "tool_calls":
                for piece in as_objects(value):
                    self._add_to_call(piece)
            elif name in _BLOCKS:
                for piece in as_objects(value):
                    _add_to_blocks(message.setdefault(name, []), piece)
            elif isinstance(value, dict):
                message[name] = as_object(message.get(name)) | value
            else:
                message[name] = value

    def _add_to_call(self, piece: Json) -> None:
        index, function = piece.get("index"), as_object(piece.get("function"))
        name, call = as_text(function.get("name")), self._calls.get(str(index))
        # Some servers number no call, or every call 0. A new name and id then start the next.
        if call is None or (name and call["function"]["name"] and _is_another(piece, call)):
            call = self._calls[str(index)] = {"function": {"name": "", "arguments": ""}}
            self._message.setdefault("tool_calls", []).append(call)
        for field, value in present(piece).items():
            if field != "index" and call.get(field) in (None, ""):
                call[field] = value
        if name != call["function"]["name"]:  # some repeat the name in every piece
            call["function"]["name"] += name
        if (arguments := function.get("arguments")) is not None:
            call["function"]["arguments"] += (
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )

    def mend(self, answer: Json) -> str | None:
        choice = next(iter(as_objects(answer.get("choices"))), {})
        error = answer.get("error") or choice.get("error")
        reasons = [as_text(choice.get(name)) for name in ("finish_reason", "native_finish_reason")]
        malformed = MALFORMED_CALL.search(f"{reasons} {error}")
        if malformed:
            answer.pop("error", None)
            written = as_object(error).get("failed_generation")
            message = {"content": written} if written else as_object(choice.get("message"))
            choice, reasons = {"message": message}, ["stop"]
        elif any(reason.lower() in _ABORTS for reason in reasons):
            return "abort"
        elif not isinstance(choice.get("message"), dict):
            return None
        message = well_formed(choice["message"])
        core = {name: message[name] for name in _CORE if name in message}
        self.own_fields = _own_fields(message)
        answer["choices"] = [{"index": 0, "message": core, "finish_reason": reasons[0] or "stop"}]
        answer |= {name: as_text(answer[name]) for name in answer.keys() & _NAMES}
        answer["created"] = answer["created"] if isinstance(answer.get("created"), int) else 0
        answer["usage"] = _usage(answer)
        return "malformed_call" if malformed else "refusal" if message.get("refusal") else None

    def lacks_usage(self, answer: Json) -> bool:
        return not as_object(answer.get("usage")).get("prompt_tokens")


def well_formed(message: Json) -> Json:
    """An assistant's message whose content, reasoning and calls are all text."""
    message = present(_without_parts(message)) | {"role": "assistant"}
    if reasoning := as_text(message.get("reasoning_content")) or as_text(message.get("reasoning")):
        message["reasoning_content"] = reasoning
    for name in message.keys() & {"content", "reasoning_content", "refusal"}:
        message[name] = as_text(message[name])
    if calls := as_objects(message.pop("tool_calls", None)):
        message["tool_calls"] = _well_formed_calls(calls)
    return message


def _own_fields(message: Json) -> Json:
    """Such as vLLM's `reasoning` and OpenRouter's `reasoning_details`, which they want back."""
    fields = {name: value for name, value in message.items() if name not in (*_CORE, *_UNUSED)}
    for name in fields.keys() & {*_BLOCKS, "reasoning_items"}:
        fields[name] = as_objects(fields[name])
    fields["provider_specific_fields"] = as_object(fields.get("provider_specific_fields"))
    return {name: value for name, value in fields.items() if value}


def _well_formed_calls(calls: list[Json]) -> list[Json]:
    """Some servers leave out a call's id, name or arguments, or give every call the same id."""
    mended, seen = [], {""}
    for call in calls:
        call_id, given = as_text(call.get("id")), present(as_object(call.get("function")))
        if call_id in seen:
            call_id = uuid.uuid4().hex[:9]
        seen.add(call_id)
        function = {
            "name": as_text(given.get("name")),
            "arguments": arguments_text(given.get("arguments", "")),
        }
        mended.append({**call, "id": call_id, "type": "function", "function": given | function})
    return mended


def _without_parts(message: Json) -> Json:
    """Mistral and some gateways send content as a list of parts, with the reasoning among them."""
    if not isinstance(parts := message.get("content"), list):
        return message
    kinds = [str(as_object(part).get("type", "text")) for part in parts]

    def words(*wanted: str) -> str:
        return as_text([part for part, kind in zip(parts, kinds, strict=True) if kind.endswith(wanted)])

    found = {"reasoning_content": words("thinking", "reasoning"), "refusal": words("refusal")}
    return message | {"content": words("text")} | {name: text for name, text in found.items() if text}


def _is_another(piece: Json, call: Json) -> bool:
    if piece.get("id") in (None, ""):
        return piece.get("index") is None
    return bool(piece["id"] != call.get("id"))


def _add_to_blocks(blocks: list[Json], piece: Json) -> None:
    """A signature covers a block's whole text, so the pieces must be joined before they are sent back."""
    last = blocks[-1] if blocks else {}
    text = next((name for name in _BLOCK_TEXTS if isinstance(last.get(name), str)), None)
    same = all(piece.get(name) == last.get(name) for name in ("type", "index"))
    if text and same and not (last.get("signature") and piece.get(text)):
        joined = last[text] + as_text(piece.get(text))
        last.update({name: value for name, value in piece.items() if value or name not in last})
        last[text] = joined
    else:
        blocks.append(dict(piece))


def _usage(answer: Json) -> Json | None:
    usage = _counts(answer.get("usage"))
    if not usage.get("prompt_tokens"):
        return None
    usage.setdefault("completion_tokens", 0)
    return {"total_tokens": usage["prompt_tokens"] + usage["completion_tokens"], **usage}


def _counts(given: Any) -> Json:
    """A count that makes no sense is left out, so that the others still stand."""
    counts: Json = {}
    for name, value in as_object(given).items():
        if name.endswith("_details"):
            counts[name] = _counts(value) or None
        elif not name.endswith("_tokens"):
            counts[name] = value
        elif (digits := str(value).removesuffix(".0")).isdecimal() and float(digits) < _MOST_TOKENS:
            counts[name] = int(digits)
    return counts
