"""How many compilers may run at once."""

import contextlib
import threading
from collections.abc import Iterator

from kernelsweep.evaluator.host import host_cores, host_memory

# The peak of nvcc or g++ on torch's headers, with some room.
BYTES_PER_SLOT = 3 << 30


def default_slots() -> int:
    """One for each core that this process may use, as far as memory allows."""
    return max(1, min(host_cores(), host_memory().available // BYTES_PER_SLOT))


class Slots:
    """Served in order of arrival, so that a build that needs two is not starved by those that need one."""

    def __init__(self, count: int) -> None:
        if count < 1:
            raise ValueError(f"compile slots must be at least 1, not {count}")
        self.count = count
        self.free = count
        self._line: list[object] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def hold(self, wanted: int = 1) -> Iterator[int]:
        taken, ticket = min(wanted, self.count), object()
        with self._changed:
            self._line.append(ticket)
            try:
                self._changed.wait_for(lambda: self._line[0] is ticket and self.free >= taken)
                self.free -= taken
            finally:
                self._line.remove(ticket)
                self._changed.notify_all()
        try:
            yield taken
        finally:
            with self._changed:
                self.free += taken
                self._changed.notify_all()
