"""Ties a trusted child's life to its parent's."""

import os
import signal
import threading
import time

_POLL_S = 0.25


def die_with_parent(parent_pid: int | None = None) -> None:
    """Pass the parent's pid from the parent itself: it may have died before this call.

    The kernel's parent-death signal would fire as soon as the parent's *thread* ends, so this watches
    the process instead. Confined children need none of this: their wardens watch over them.
    """
    expected = parent_pid or os.getppid()

    def watch() -> None:
        while os.getppid() == expected:
            time.sleep(_POLL_S)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="die-with-parent", daemon=True).start()
