"""The driver's side of one running episode. It outlives the actors that play it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from kernelsweep.agents.events import Event
from kernelsweep.agents.protocols import Halted
from kernelsweep.evaluator.episode import EpisodeEvaluator
from kernelsweep.evaluator.records.base import BadProblem, HarnessError
from kernelsweep.evaluator.records.job import Action, Evaluation
from kernelsweep.sweep.driver.gate import ModelGate


class RunningEpisode:
    def __init__(
        self,
        evaluator: EpisodeEvaluator,
        gate: ModelGate,
        record: Callable[[Event], Awaitable[None]],
        pause: Callable[[str], None],
        interrupted: Callable[[], bool],
    ) -> None:
        self._evaluator, self._gate, self._record, self._pause = evaluator, gate, record, pause
        self._interrupted = interrupted
        self._in_flight = 0  # requests that the gate has let through
        self._unrecorded = 0  # requests that have ended, whose event or retry has not come yet
        self._open: dict[asyncio.Future[Any], str] = {}

    @property
    def awaits_paid_reply(self) -> bool:
        """Whether a reply that is paid for may still be on its way to the journal."""
        return bool(self._in_flight or self._unrecorded or "record" in self._open.values())

    def serve(self, method: str, arguments: tuple[Any, ...]) -> asyncio.Future[Any] | None:
        if method in ("leave", "pause"):
            (self._leave if method == "leave" else self._pause)(*arguments)
            return None
        self._unrecorded = max(self._unrecorded - 1, 0)
        handlers: dict[str, Any] = {"enter": self._enter, "record": self._record, "evaluate": self._evaluate}
        task = asyncio.ensure_future(handlers[method](*arguments))
        self._open[task] = method
        task.add_done_callback(self._open.pop)
        return task

    async def settle(self, abandon: bool = False) -> None:
        """Call once its actor is gone. Unless abandoned, an evaluation finishes for the next actor."""
        for task, method in self._open.items():
            if method == "enter" or (abandon and method == "evaluate"):
                task.cancel()
        while self._in_flight:
            self._leave()
        self._unrecorded = 0
        if self._open:
            await asyncio.wait(list(self._open))

    async def _enter(self, tokens: int) -> None:
        await self._gate.enter(tokens)
        self._in_flight += 1

    def _leave(self, cooldown_s: float = 0.0, more_tokens: int = 0) -> None:
        if self._in_flight:
            self._in_flight -= 1
            self._unrecorded += 1
            self._gate.leave(cooldown_s, more_tokens)

    async def _evaluate(self, action: Action, source: str, options: Mapping[str, str]) -> Evaluation:
        if self._interrupted():
            raise Halted
        try:
            return await self._evaluator.call(action, source, options)
        except (HarnessError, BadProblem):
            raise
        except Exception as error:
            raise HarnessError(f"{type(error).__name__}: {error}") from error
        finally:
            # Ctrl-C may have killed the runner or the compiler too, so this answer must not be recorded.
            if self._interrupted():
                raise Halted
