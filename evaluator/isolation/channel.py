"""JSON messages and file descriptors over a Unix socket, whose other end may be hostile."""

import array
import contextlib
import json
import os
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

MAX_MESSAGE_BYTES = 16 << 20
MAX_ORDER_BYTES = 256 << 20  # from a trusted process to its child, such as a problem with its files
MAX_FDS = 4096

_AWAKE_S = 0.004
_MAGIC = b"\xffKS1"
_HEADER = struct.Struct("<4sI")
_FDS_AT_ONCE = 250  # the kernel takes 253 in one call
_ANCILLARY_BYTES = socket.CMSG_SPACE(253 * 4)
# Plain integers: combining the enums would cost more than the system call.
_RECEIVE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_FDS_LOST = int(socket.MSG_CTRUNC)


class ChannelClosed(Exception):
    """The other end is gone."""


class ChannelGarbled(Exception):
    """The other end wrote something that is not a message."""


class Channel:
    """For one thread at a time. A `receive` that timed out can be called again and loses nothing."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)
        self._sock = sock
        self.most_sent = self.most_received = MAX_MESSAGE_BYTES
        self._frame = bytearray()
        self._fds: list[int] = []

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self._sock.fileno()

    def send(self, message: dict[str, Any], fds: Sequence[int] = (), timeout: float | None = 60.0) -> None:
        """The caller keeps its descriptors. Raises TimeoutError if the other end does not read."""
        batches = [fds[start : start + _FDS_AT_ONCE] for start in range(0, len(fds), _FDS_AT_ONCE)]
        # Each batch of descriptors needs a byte of its own to travel with.
        body = json.dumps(message).encode().ljust(len(batches))
        if len(body) > self.most_sent or len(fds) > MAX_FDS:
            raise ValueError(f"a message of {len(body):,} bytes and {len(fds):,} descriptors is too large")
        rest = memoryview(_HEADER.pack(_MAGIC, len(body)) + body)
        deadline = _deadline(timeout)
        while rest:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)) for fds in batches[:1]]
            try:
                sent = self._sock.sendmsg([rest[:1] if len(batches) > 1 else rest], rights, _SEND_FLAGS)
            except BlockingIOError:
                self._wait(select.POLLOUT, deadline)
            except ConnectionError as error:
                raise ChannelClosed from error
            else:
                rest, batches = rest[sent:], batches[1:]

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        """Descriptors of the previous message that nobody took are closed."""
        deadline = _deadline(timeout)
        if not self._frame:
            self._close_fds()
            self._wait(select.POLLIN, deadline)
        self._fill(_HEADER.size, deadline)
        _, size = _HEADER.unpack_from(self._frame)
        if size > self.most_received:
            raise ChannelGarbled(f"a message of {size:,} bytes is over the limit")
        self._fill(_HEADER.size + size, deadline)
        body, self._frame = self._frame[_HEADER.size :], bytearray()
        try:
            message = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ChannelGarbled("a message is not JSON") from error
        if not isinstance(message, dict):
            raise ChannelGarbled("a message is not a JSON object")
        return message

    def is_readable(self, timeout: float) -> bool:
        """Waits for the first byte of a message, or for the other end to go."""
        with contextlib.suppress(ChannelClosed):
            try:
                self._wait(select.POLLIN, _deadline(timeout))
            except TimeoutError:
                return False
        return True

    def stay_awake(self) -> None:
        """Polls for a message that is due at once. A core that sleeps comes back late, with cold caches."""
        deadline = time.monotonic() + _AWAKE_S
        while not self.is_readable(0) and time.monotonic() < deadline:
            pass

    def take_fds(self) -> list[int]:
        """The descriptors that came with the last message. They are now the caller's to close."""
        fds, self._fds = self._fds, []
        return fds

    def hang_up(self) -> None:
        """The other end sees the channel close, but can still answer."""
        self._sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._close_fds()
        self._sock.close()

    def _fill(self, size: int, deadline: float | None) -> None:
        """Never reads past the frame, so that descriptors stay with their own message."""
        while True:
            if not _MAGIC.startswith(self._frame[: len(_MAGIC)]):
                raise ChannelGarbled(f"not a message: {bytes(self._frame)!r}")
            if len(self._frame) >= size:
                return
            try:
                self._read(min(size - len(self._frame), 1 << 18))
            except BlockingIOError:
                self._wait(select.POLLIN, deadline)

    def _read(self, size: int) -> None:
        try:
            data, ancillary, flags, _ = self._sock.recvmsg(size, _ANCILLARY_BYTES, _RECEIVE_FLAGS)
        except ConnectionError as error:
            raise ChannelClosed from error
        for level, kind, payload in ancillary:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._fds.extend(array.array("i", payload))
        if flags & _FDS_LOST or len(self._fds) > MAX_FDS:
            self._close_fds()
            raise ChannelGarbled("a message came with more descriptors than this process may open")
        if not data:
            raise ChannelClosed
        self._frame += data

    def _wait(self, event: int, deadline: float | None) -> None:
        if self.fileno() < 0:
            raise ChannelClosed
        poller = select.poll()
        poller.register(self._sock, event)
        left_ms = None if deadline is None else min(max(deadline - time.monotonic(), 0) * 1000, 2**31 - 1)
        if not poller.poll(left_ms):
            raise TimeoutError("the other process did not answer in time")

    def _close_fds(self) -> None:
        for fd in self.take_fds():
            os.close(fd)


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
