"""The fork server's own process: it imports once, then forks a warden for each request."""

import contextlib
import functools
import gc
import importlib
import os
import signal
import socket
import sys

from kernelsweep.evaluator.isolation import allowlist, landlock, linux, namespaces, warden
from kernelsweep.evaluator.isolation.channel import Channel


def main(fd: int, modules: list[str]) -> None:
    requests = socket.socket(fileno=fd)
    readable = allowlist.default_readable()
    os.chdir("/")
    available = {"namespaces": _namespaces_work(), "landlock": landlock.version()}
    layers = [name for name, works in available.items() if works]
    for module in modules:
        # Preloading only saves time: a runner that needs a broken module reports the error itself.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    gc.freeze()  # or each child's first collection would copy every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while fds := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=fds[0]) as control:
            warden.fork(functools.partial(_be_warden, requests, Channel(control), readable, layers))
    os._exit(0)


def _be_warden(requests: socket.socket, control: Channel, readable: list[str], layers: list[str]) -> None:
    requests.close()
    os.setsid()  # a signal to the server's group must not keep a warden from clearing up
    warden.guard(control, readable, layers)


def _namespaces_work() -> bool:
    """Kernels and container runtimes refuse at different steps, so try them all."""

    def inside() -> None:
        namespaces.replace_root([sys.executable, "/sys"], allowlist.devices(gpu=False), 1 << 20)
        linux.drop_privileges()

    def outside() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        namespaces.enter()
        sys.exit(os.waitpid(warden.fork(inside), 0)[1] != 0)

    return os.waitpid(warden.fork(outside), 0)[1] == 0


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
