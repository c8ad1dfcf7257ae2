"""One request and its answer, seen where litellm hands them to httpx."""

import contextlib
import enum
import json
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx

from kernelsweep.agents.wire.base import Json, WireFormat, as_object, parse
from kernelsweep.agents.wire.chat import Chat
from kernelsweep.agents.wire.native import Gemini, Messages, Responses

_FORMATS: dict[str, type[WireFormat]] = {
    "/chat/completions": Chat,
    "/responses": Responses,
    "/messages": Messages,
    ":rawPredict": Messages,
    ":generateContent": Gemini,
}
_BODY_HEADERS = ("content-length", "content-encoding", "content-type", "transfer-encoding")
_ABOUT_STREAMS = re.compile(r"\bstream|include_usage", re.I)
_REQUESTS_FAULT = re.compile(r"invalid_|context_length|insufficient_quota|content_filter|_policy")


class Streaming(enum.Enum):
    UNTRIED = enum.auto()
    ON = enum.auto()
    OFF = enum.auto()


@dataclass
class Endpoint:
    """What has been learnt about a server."""

    streaming: Streaming = Streaming.UNTRIED


@dataclass
class _Answer:
    status: int
    headers: httpx.Headers
    text: str  # what was not an event of a stream
    body: Json | None
    streamed: bool
    garbled: bool = False  # a stream whose events are not JSON


@dataclass
class Exchange:
    endpoint: Endpoint
    # Given the request and the answer, the usage of a malformed call that came as an error, with none.
    estimate_usage: Callable[[Json, Json], Json]
    sent: Json = field(default_factory=dict)
    status: int | None = None
    headers: httpx.Headers = field(default_factory=httpx.Headers)
    error_text: str = ""
    ending: str | None = None  # see WireFormat.mend
    own_fields: Json = field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    async def send(self, client: httpx.AsyncClient, request: httpx.Request, **options: Any) -> httpx.Response:
        self.sent = as_object(json.loads(request.content))
        kind = _format(request, self.sent)
        if kind is None:
            response = await _send(client, request, **options)
            self.status, self.headers = response.status_code, response.headers
            return response
        answer = await self._ask(client, request, kind, options)
        if answer.body is not None:
            self._mend(kind(), answer, answer.body)
        text = answer.text if answer.body is None else json.dumps(answer.body)
        self.status, self.headers = answer.status, answer.headers
        self.error_text = text if answer.status >= 400 else ""
        headers = [*_without_body_headers(answer.headers), (b"content-type", b"application/json")]
        return httpx.Response(answer.status, headers=headers, content=text.encode(), request=request)

    async def _ask(
        self, client: httpx.AsyncClient, request: httpx.Request, kind: type[WireFormat], options: Json
    ) -> _Answer:
        """A server that refuses streams, or reports usage only without one, is asked for whole answers."""
        endpoint, wire = self.endpoint, kind()
        # AWS signs the body, which therefore cannot change.
        if endpoint.streaming is Streaming.OFF or request.headers.get("authorization", "").startswith("AWS4"):
            return await _read(client, request, wire, options)
        url, body = wire.streaming(request.url, self.sent)
        headers = [*_without_body_headers(request.headers), (b"content-type", b"application/json")]
        streaming = httpx.Request(
            "POST", url, headers=headers, content=json.dumps(body), extensions=request.extensions
        )
        answer = await _read(client, streaming, wire, options)
        if endpoint.streaming is Streaming.ON:
            return answer
        if answer.streamed and answer.body is not None and not answer.body.get("error"):
            if not wire.lacks_usage(answer.body):
                endpoint.streaming = Streaming.ON
                return answer
            whole = await _read(client, request, kind(), options)
            if whole.status != 200 or whole.body is None:
                return answer
            endpoint.streaming = Streaming.ON if wire.lacks_usage(whole.body) else Streaming.OFF
            return whole
        refused = answer.status >= 400 and answer.status != 429 and _ABOUT_STREAMS.search(answer.text)
        if refused or answer.garbled or (answer.status in (404, 405) and url != request.url):
            answer = await _read(client, request, kind(), options)
            if answer.status == 200:
                endpoint.streaming = Streaming.OFF
        return answer

    def _mend(self, wire: WireFormat, answer: _Answer, body: Json) -> None:
        self.ending, self.own_fields = wire.mend(body), wire.own_fields
        if self.ending == "malformed_call":
            answer.status = 200
            if wire.lacks_usage(body):
                body["usage"] = self.estimate_usage(self.sent, body)
        elif answer.streamed and answer.status < 400 and body.get("error"):
            answer.status, answer.body = _status_of(body["error"]), {"error": body["error"]}


def _format(request: httpx.Request, body: Json) -> type[WireFormat] | None:
    if body.get("stream"):  # litellm streams by itself where a provider can do nothing else
        return None
    kind = next((kind for end, kind in _FORMATS.items() if request.url.path.endswith(end)), None)
    # Vertex serves other makers' models at the same address as Claude.
    return None if request.url.path.endswith(":rawPredict") and "anthropic_version" not in body else kind


async def _read(
    client: httpx.AsyncClient, request: httpx.Request, wire: WireFormat, options: Json
) -> _Answer:
    """The lines themselves say whether they are a stream: small servers send any content type."""
    response = await _send(client, request, **{**options, "stream": True})
    other_lines, streamed, garbled = [], False, False
    async with contextlib.aclosing(response):
        async for line in _lines(response):
            if not line.startswith("data:"):
                other_lines.append("" if streamed else line + "\n")
                continue
            streamed, data = True, line.removeprefix("data:").strip()
            if data == "[DONE]":
                wire.ended = True
            elif (event := parse(data)) is not None:
                wire.add(event)
            elif data:
                garbled = True
    text = "".join(other_lines)
    if not streamed:
        return _Answer(response.status_code, response.headers, text, parse(text), streamed)
    if wire.answer.get("error") or (wire.ended and not garbled):
        return _Answer(response.status_code, response.headers, text, wire.answer, streamed)
    broken = {"error": {"message": "The reply broke off before its end."}}
    return _Answer(502, response.headers, "", broken, streamed, garbled and wire.ended)


async def _lines(response: httpx.Response) -> AsyncIterator[str]:
    """httpx's own also breaks at Unicode's line separators, which a model's text can hold."""
    rest = ""
    async for text in response.aiter_text():
        *lines, rest = (rest + text).split("\n")
        for line in lines:
            yield line
    yield rest


def _status_of(error: Any) -> int:
    """The status that an error in a stream would have had before the stream began."""
    fields = as_object(error)
    for name in ("status_code", "code"):
        if fields.get(name) in range(400, 600):
            return int(fields[name])
    kind = f"{fields.get('type')} {fields.get('code')}"
    return 429 if "rate_limit" in kind else 400 if _REQUESTS_FAULT.search(kind) else 500


def _without_body_headers(headers: httpx.Headers) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers.raw if name.decode().lower() not in _BODY_HEADERS]


_current: ContextVar[Exchange | None] = ContextVar("exchange", default=None)
_send = httpx.AsyncClient.send


async def _watched_send(self: httpx.AsyncClient, request: httpx.Request, **options: Any) -> httpx.Response:
    """litellm builds a client for each provider, and this is the one place that they all pass through."""
    exchange = _current.get()
    if exchange and request.method == "POST" and "json" in request.headers.get("content-type", ""):
        return await exchange.send(self, request, **options)
    return await _send(self, request, **options)


httpx.AsyncClient.send = _watched_send  # type: ignore[method-assign]
