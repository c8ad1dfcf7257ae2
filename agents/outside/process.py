"""Starts an agent's program, confined, with a network that holds one socket: our gateway's.

The socket is opened in there and handed out to us, so no other process on the machine can reach it either.
"""

import os
import socket

from kernelsweep.agents.outside.programs import Program
from kernelsweep.agents.outside.tool_command import PORT
from kernelsweep.agents.outside.workspace import Workspace
from kernelsweep.evaluator.isolation.channel import ChannelClosed
from kernelsweep.evaluator.isolation.environment import clean_environment
from kernelsweep.evaluator.isolation.forkserver import Child, ForkServer
from kernelsweep.evaluator.isolation.level import containment_level, weakness
from kernelsweep.evaluator.isolation.policy import Policy
from kernelsweep.evaluator.records.base import HarnessError

_START_TIMEOUT_S = 300
_server = ForkServer(preload=["kernelsweep.agents.outside.inside"])


def require_namespaces() -> None:
    if weak := weakness(containment_level()):
        raise HarnessError(f"an outside agent needs a network of its own, and so namespaces. {weak}")


def start_agent(program: Program, workspace: Workspace, memory_gb: float) -> tuple[Child, socket.socket]:
    """Blocks until it has started. The agent's first request waits in the socket until someone serves it."""
    require_namespaces()
    path = os.pathsep.join([str(workspace.given), program.env.get("PATH") or clean_environment()["PATH"]])
    policy = Policy(
        workspace.work,
        readable=[workspace.given, *program.readable],
        writable=[workspace.home],
        env={"HOME": str(workspace.home), "TMPDIR": "/tmp", **program.env, "PATH": path},
        memory_bytes=int(memory_gb * 2**30),
    )
    child = _server.spawn("kernelsweep.agents.outside.inside:main", policy)
    try:
        child.channel.send({"argv": program.argv, "stdin": str(workspace.task_file), "port": PORT})
        child.channel.receive(_START_TIMEOUT_S)
    except (ChannelClosed, TimeoutError):
        raise HarnessError(f"the agent's workspace cannot be set up: {child.stop().output[-500:]}") from None
    return child, socket.socket(fileno=child.channel.take_fds()[0])
