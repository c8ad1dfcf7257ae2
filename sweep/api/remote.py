"""The client of `kernelsweep serve`. It needs no GPU, compiler, torch or Ray."""

import asyncio
import contextlib
import ipaddress
import os
import secrets
import time
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from kernelsweep.evaluator.records.base import HarnessError
from kernelsweep.evaluator.records.job import Action
from kernelsweep.evaluator.records.verdict import Verdict
from kernelsweep.problems.record import Problem

TOKEN_VARIABLE = "KERNELSWEEP_TOKEN"
STOPPING = "the server is stopping"
OUTAGE_S = 120.0  # long enough for a server to restart
_POLL_S = 50  # under the minute of silence at which proxies hang up
_MOST_PAUSE_S = 5.0


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _SendAgain(Exception):
    """The server is there, but does not hold the job: its queue is full, or it is restarting."""


class RemoteJudge:
    """For one event loop. A job has an id, so that it is judged once however often it must be sent."""

    def __init__(self, url: str, token: str | None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"url must be such as http://127.0.0.1:8642, not {url!r}")
        self._url, self._through_proxy = url.rstrip("/"), not is_loopback(parts.hostname)
        self._token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        self._session: aiohttp.ClientSession | None = None
        self._calls: set[asyncio.Task[Any]] = set()
        self._closed = False

    async def open(self) -> str:
        """Returns the type of the server's device."""
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else None,
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=2 * _POLL_S),
            connector=aiohttp.TCPConnector(limit=0),
            trust_env=self._through_proxy,
        )
        try:
            status, health = await self._ask("GET", "/health")
        except ConnectionError as error:
            raise HarnessError(f"cannot reach a kernelsweep server at {self._url}: {error}") from None
        if "device_type" not in health:
            raise self._refusal(status, health)
        return health["device_type"]

    async def close(self) -> None:
        """The server is told to drop the jobs that nobody waits for any more."""
        self._closed = True
        for call in self._calls:
            if not call.cancelling():
                call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._session:
            await self._session.close()

    async def call(self, action: Action, problem: Problem, source: str, settings: dict[str, Any]) -> Verdict:
        job = {
            "id": secrets.token_hex(16),
            "action": "check" if action == "check" else "evaluate",
            "problem": problem.model_dump(),
            "submission": source,
            "settings": settings,
        }
        if self._closed:
            raise HarnessError("the Evaluator is closed")
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        try:
            return Verdict.model_validate(await self._result(job))
        except asyncio.CancelledError:
            with contextlib.suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(self._ask("DELETE", f"/jobs/{job['id']}"), _MOST_PAUSE_S)
            if self._closed:
                raise HarnessError("the Evaluator was closed during this call") from None
            raise

    async def _result(self, job: dict[str, Any]) -> dict[str, Any]:
        heard, accepted = time.monotonic(), False

        async def follow() -> dict[str, Any]:
            nonlocal heard, accepted
            while True:
                if accepted:
                    status, body = await self._ask("GET", f"/jobs/{job['id']}?wait={_POLL_S}")
                else:
                    status, body = await self._ask("POST", "/jobs", job)
                heard = time.monotonic()
                if body.get("result"):
                    return body["result"]
                if body.get("state") not in ("queued", "running"):
                    break
                accepted = True
            # A server with no run directory forgets its jobs when it restarts.
            forgotten, accepted = accepted and status == 404, False
            if forgotten or status == 429 or body.get("detail") == STOPPING:
                raise _SendAgain
            raise self._refusal(status, body)

        retrying = AsyncRetrying(
            retry=retry_if_exception_type((ConnectionError, _SendAgain)),
            wait=wait_random_exponential(0.1, _MOST_PAUSE_S),
            stop=lambda _: time.monotonic() - heard > OUTAGE_S,
            reraise=True,
        )
        try:
            return await retrying(follow)
        except ConnectionError as error:
            raise HarnessError(f"the server at {self._url} does not answer: {error}") from None

    async def _ask(self, method: str, path: str, data: object = None) -> tuple[int, dict[str, Any]]:
        assert self._session
        try:
            async with self._session.request(method, self._url + path, json=data) as response:
                if response.content_type == "application/json":
                    return response.status, await response.json()
                if response.status >= 500:  # a proxy's page, while the server behind it is down
                    raise ConnectionError(f"HTTP status {response.status}")
                return response.status, {}
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(str(error) or type(error).__name__) from error

    def _refusal(self, status: int, body: dict[str, Any]) -> Exception:
        detail = body.get("detail") or "it does not answer as a kernelsweep server does"
        return (ValueError if status in (400, 413) else HarnessError)(
            f"{self._url}: {detail} (HTTP {status})"
        )
