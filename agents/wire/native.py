"""The formats that only their makers speak: OpenAI's Responses, Anthropic's Messages, and Gemini's."""

import httpx

from kernelsweep.agents.wire.base import (
    MALFORMED_CALL,
    Json,
    WireFormat,
    arguments_object,
    arguments_text,
    as_object,
    as_objects,
    as_text,
    present,
)


class Responses(WireFormat):
    def add(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_item.done":
            self.answer.setdefault("output", []).append(event.get("item"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            response = as_object(event.get("response"))
            self.answer = {**response, "output": response.get("output") or self.answer.get("output", [])}
            self.ended = True
        elif kind == "error":
            self.answer["error"] = event.get("error") or event

    def mend(self, answer: Json) -> str | None:
        if "output" not in answer or answer.get("error"):
            return None
        if answer.get("status") in ("failed", "cancelled"):
            return "abort"
        ending = None
        answer["output"] = items = as_objects(answer["output"])
        for item in items:
            if item.get("type") == "function_call":
                _make_text(item, "call_id", "name")
                item["arguments"] = arguments_text(present(item).get("arguments", ""))
            elif item.get("type") == "message":
                if any(part.get("type") == "refusal" for part in as_objects(item.get("content"))):
                    ending = "refusal"
                item["content"] = [_output_text(as_text(item.get("content")))]
        # litellm fails on a reply that holds nothing but reasoning, which is paid for all the same.
        if not any(item.get("type") in ("message", "function_call") for item in items):
            empty = {"id": "msg_empty", "role": "assistant", "status": "completed"}
            items.append({"type": "message", **empty, "content": [_output_text("")]})
        return ending


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


class Messages(WireFormat):
    def __init__(self) -> None:
        super().__init__()
        self._blocks: dict[str, Json] = {}

    def streaming(self, url: httpx.URL, body: Json) -> tuple[httpx.URL, Json]:
        """Vertex has an address of its own for streams."""
        return super().streaming(httpx.URL(str(url).replace(":rawPredict", ":streamRawPredict")), body)

    def add(self, event: Json) -> None:
        kind, index, delta = event.get("type"), str(event.get("index")), as_object(event.get("delta"))
        if kind == "message_start":
            self.answer |= as_object(event.get("message"))
        elif kind == "content_block_start":
            self._blocks[index] = as_object(event.get("content_block"))
            self.answer["content"] = list(self._blocks.values())
        elif kind == "content_block_delta" and index in self._blocks:
            block = self._blocks[index]
            for name in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
                block[name] = as_text(block.get(name)) + as_text(delta[name])
        elif kind == "message_delta":
            usage = as_object(self.answer.get("usage")) | present(as_object(event.get("usage")))
            self.answer |= {**delta, "usage": usage}
            self.ended = self.ended or bool(delta.get("stop_reason"))
        elif kind == "error":
            self.answer["error"] = event.get("error") or event

    def mend(self, answer: Json) -> str | None:
        if "content" not in answer:
            return None
        content = answer["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else as_objects(content)
        answer["content"] = [block for block in blocks if "type" in block]
        for block in answer["content"]:
            written = block.pop("partial_json", None)
            if written or block["type"] == "tool_use":
                _make_text(block, "id", "name")
                block["input"] = arguments_object(written or block.get("input"))
            elif block["type"] in ("text", "thinking"):
                _make_text(block, block["type"])
        return None


class Gemini(WireFormat):
    def __init__(self) -> None:
        super().__init__()
        self._parts: list[Json] = []
        self._candidate: Json = {}

    def streaming(self, url: httpx.URL, body: Json) -> tuple[httpx.URL, Json]:
        url = httpx.URL(str(url).replace(":generateContent", ":streamGenerateContent"))
        return url.copy_set_param("alt", "sse"), body

    def add(self, event: Json) -> None:
        self.answer |= event
        for candidate in as_objects(event.get("candidates"))[:1]:
            self._candidate |= {**candidate, "content": {"role": "model", "parts": self._parts}}
            for part in as_objects(as_object(candidate.get("content")).get("parts")):
                self._add_part(part)
        if self._candidate:
            self.answer["candidates"] = [self._candidate]
        blocked = as_object(self.answer.get("promptFeedback")).get("blockReason")
        self.ended = bool(self._candidate.get("finishReason") or blocked)

    def _add_part(self, part: Json) -> None:
        last = self._parts[-1] if self._parts else {}
        same = "text" in last and "text" in part and bool(last.get("thought")) == bool(part.get("thought"))
        if same and not last.get("thoughtSignature"):
            last.update(part, text=as_text(last["text"]) + as_text(part["text"]))
        elif part != {"text": ""}:
            self._parts.append(part)

    def mend(self, answer: Json) -> str | None:
        for candidate in as_objects(answer.get("candidates"))[:1]:
            parts = as_objects(as_object(candidate.get("content")).get("parts"))
            for part in parts:
                if "text" in part:
                    _make_text(part, "text")
                if "functionCall" in part:
                    part["functionCall"] = call = as_object(part["functionCall"])
                    _make_text(call, "name", *call.keys() & {"id"})
                    call["args"] = arguments_object(call.get("args"))
            candidate["content"] = {"role": "model", "parts": parts}
            if MALFORMED_CALL.search(as_text(candidate.get("finishReason"))):
                parts.append({"text": as_text(candidate.pop("finishMessage", None))})
                candidate["finishReason"] = "STOP"
                return "malformed_call"
        return None


def _make_text(fields: Json, *names: str) -> None:
    fields.update({name: as_text(fields.get(name)) for name in names})
