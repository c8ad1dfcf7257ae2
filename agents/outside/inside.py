"""The first step inside an agent's confinement: hand out a listening socket, and become the agent."""

import os
import socket

from kernelsweep.evaluator.isolation.channel import Channel
from kernelsweep.evaluator.isolation.confine import execute


def main(parent: Channel) -> None:
    order = parent.receive()
    with socket.create_server(("127.0.0.1", order["port"])) as listener:
        parent.send({}, [listener.fileno()])
    parent.close()
    os.dup2(os.open(order["stdin"], os.O_RDONLY), 0)
    execute(order["argv"])
