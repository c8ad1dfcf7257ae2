"""Work that many callers ask for at once, done once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class Memo(Generic[_Result]):
    """Keeps the latest results for one event loop. A failure is not kept, so the next caller tries again."""

    def __init__(self, size: int, keep: Callable[[_Result], bool] = lambda _: True) -> None:
        self._size, self._keep = size, keep
        self._tasks: dict[Hashable, asyncio.Future[_Result]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def get(self, key: Hashable, work: Callable[[], Awaitable[_Result]]) -> _Result:
        if (task := self._tasks.pop(key, None)) is None:
            task = asyncio.ensure_future(work())
            task.add_done_callback(lambda done: self._settle(key, done))
        self._tasks[key] = task
        if len(self._tasks) > self._size:
            del self._tasks[next(iter(self._tasks))]
        return await asyncio.shield(task)  # one caller's cancellation must not fail the others

    def _settle(self, key: Hashable, task: asyncio.Future[_Result]) -> None:
        useless = task.cancelled() or task.exception() or not self._keep(task.result())
        if useless and self._tasks.get(key) is task:
            del self._tasks[key]
