"""A Ray cluster whose nodes are `ray start` processes on loopback, each with a cache of its own if asked."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.sweep.harness import alive, wait_until

# Plain `ray start` would ask the cloud metadata addresses where it is.
_RAY = (
    "from kernelsweep.sweep.cluster.connection import keep_ray_private; keep_ray_private();"
    "from ray.scripts.scripts import main; main()"
)


class LoopbackCluster:
    def __init__(self, *head_options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # A dead node is noticed in seconds, as it is on a real network once its connections reset.
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "1000",
        }
        self.nodes = []
        self._head_options = head_options
        self._folder = tempfile.TemporaryDirectory(prefix="ks-", dir="/tmp", ignore_cleanup_errors=True)

    def __enter__(self):
        head = ["--head", f"--port={self._port}", "--include-dashboard=false", "--disable-usage-stats"]
        try:
            self._start(*head, f"--temp-dir={self._folder.name}", *self._head_options)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for node in reversed(self.nodes[:]):
            self.kill_node(node)
        self._folder.cleanup()

    def add_node(self, *options, env=None):
        return self._start(f"--address={self.address}", *options, env=env)

    def processes(self, node=None):
        found = []
        for each in [node] if node else self.nodes:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [each, *each.children(recursive=True)]
        return found

    def kill_node(self, node):
        """As a power cut would."""
        victims = self.processes(node)
        for process in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
        wait_until(lambda: not alive(victims), 30)
        self.nodes.remove(node)

    def _start(self, *options, env=None):
        common = [
            "--block",
            f"--object-store-memory={100 << 20}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        common.append("--dashboard-agent-listen-port=0")
        log = Path(self._folder.name, f"node-{secrets.token_hex(4)}.log")
        environment = (
            os.environ | self.env | {"TMPDIR": self._folder.name, "PYTHONUNBUFFERED": "1"} | (env or {})
        )
        with open(log, "wb") as output:
            command = [sys.executable, "-c", _RAY, "start", *common, *options]
            node = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT, cwd="/")
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 180)
        assert node.poll() is None and "Ray runtime started" in log.read_text(), log.read_text()
        return node
