"""Answers in the formats of Anthropic, Gemini and OpenAI's Responses API, whole and as their streams."""

import json
import struct
import zlib
from importlib.resources import files

import yaml

from tests.agents.provider import Raw, chunks, pieces, stream

HOSTED_PRESETS = ("claude", "deepseek", "gemini", "gpt", "grok")


def preset(name):
    """Its settings, without the key that a loopback server has no use for."""
    settings = yaml.safe_load((files("kernelsweep.conf") / "models" / f"{name}.yaml").read_text())[name]
    return {**settings, "api_key_env": None}


def claude_says(*content, stop_reason="tool_use", **usage):
    usage = {"input_tokens": 10, "output_tokens": 50, **usage}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
    return Raw({**head, "content": list(content), "stop_reason": stop_reason, "usage": usage})


def tool_use(number, name, **arguments):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}


def gemini_says(*parts, **candidate):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 20, "thoughtsTokenCount": 30}
    content = {"content": {"role": "model", "parts": list(parts)}} if parts else {}
    candidates = [{"index": 0, "finishReason": "STOP", **content, **candidate}]
    return Raw({"candidates": candidates, "usageMetadata": {**usage, "totalTokenCount": 60}})


def gpt_says(*output, **fields):
    head = {"id": "resp_1", "object": "response", "created_at": 1, "status": "completed", "model": "gpt-5.2"}
    usage = {"input_tokens": 10, "output_tokens": 50, "total_tokens": 60}
    usage |= {"input_tokens_details": {"cached_tokens": 4}, "output_tokens_details": {"reasoning_tokens": 30}}
    return Raw({**head, "output": list(output), "usage": usage, **fields})


def function_call(number, name, **arguments):
    ids = {"id": f"fc_{number}", "call_id": f"call_x{number}"}
    return {"type": "function_call", **ids, "name": name, "arguments": json.dumps(arguments)}


def output_message(*parts):
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": parts}


def bedrock_says(*content, stop_reason="end_turn"):
    usage = {"inputTokens": 10, "outputTokens": 50, "cacheReadInputTokens": 2000, "totalTokens": 2060}
    message = {"role": "assistant", "content": list(content)}
    return Raw({"output": {"message": message}, "stopReason": stop_reason, "usage": usage})


def bedrock_stream(whole, cut=None):
    """In AWS's binary event stream."""
    frames = [_aws_frame(*event) for event in _bedrock_events(whole.body)]
    return Raw(b"".join(frames[:cut]), headers={"Content-Type": "application/vnd.amazon.eventstream"})


def _bedrock_events(body):
    yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(body["output"]["message"]["content"]):
        place = {"contentBlockIndex": index}
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            yield "contentBlockStart", place | {"start": start}
            deltas = [{"toolUse": {"input": piece}} for piece in pieces(json.dumps(use["input"]))]
        elif thought := block.get("reasoningContent", {}).get("reasoningText"):
            fields = [
                *({"text": piece} for piece in pieces(thought["text"])),
                {"signature": thought["signature"]},
            ]
            deltas = [{"reasoningContent": each} for each in fields]
        else:
            deltas = [{"text": piece} for piece in pieces(block["text"], 200)]
        yield from (("contentBlockDelta", place | {"delta": delta}) for delta in deltas)
        yield "contentBlockStop", place
    yield "messageStop", {"stopReason": body["stopReason"]}
    yield "metadata", {"usage": body["usage"], "metrics": {"latencyMs": 1}}


def _aws_frame(kind, event):
    fields = {":event-type": kind, ":message-type": "event", ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps(event).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


def events_of(whole):
    body = whole.body
    if "choices" in body:
        return chunks(body)
    if "candidates" in body:
        return list(_gemini_events(body))
    return list(_responses_events(body) if "output" in body else _claude_events(body))


def streamed(whole):
    return stream(*events_of(whole))


def _claude_events(body):
    opening = {**body, "content": [], "stop_reason": None, "usage": {**body["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(body["content"]):
        texts = [name for name in ("text", "thinking", "signature") if isinstance(block.get(name), str)]
        deltas = [{"type": f"{name}_delta", name: piece} for name in texts for piece in pieces(block[name])]
        empty = dict.fromkeys(texts, "")
        if "input" in block:
            empty["input"] = {}
            written = pieces(json.dumps(block["input"]))
            deltas += [{"type": "input_json_delta", "partial_json": piece} for piece in written]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield from ({"type": "ping"}, {"type": "content_block_stop", "index": index})
    usage = {"input_tokens": None, "output_tokens": body["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


def _gemini_events(body):
    candidate = dict(body["candidates"][0])
    for part in candidate.pop("content", {"parts": []})["parts"]:
        split = [part]
        if isinstance(part.get("text"), str):
            split = [{"text": piece} for piece in pieces(part["text"])]
            split = [each | {"thought": True} if part.get("thought") else each for each in split]
            split[-1] = part | split[-1]  # the signature comes with the last piece
        for each in split:
            content = {"role": "model", "parts": [each]}
            yield {"candidates": [{"content": content}], "usageMetadata": {"promptTokenCount": 10}}
    yield {**body, "candidates": [{**candidate, "content": {"role": "model", "parts": [{"text": ""}]}}]}


def _responses_events(body):
    yield {"type": "response.created", "response": {**body, "status": "in_progress", "output": []}}
    for index, item in enumerate(body["output"]):
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{body['status']}", "response": body}
