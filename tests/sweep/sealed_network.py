"""Runs a sweep inside a network namespace of its own, and reports every packet that was not for loopback.

Started by `unshare -rn`. Every address is routed to the namespace's own loopback device, so whatever is
sent can be seen there, and nothing can leave.
"""

import ctypes
import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

from tests.agents.provider import Provider, call, playback
from tests.sweep.harness import kernelsweep

CONTROL = "192.0.2.1"  # reserved for documentation; in here, it is our own listener
_SIOCSIFFLAGS, _UP_AND_RUNNING, _ETH_P_IP, _SO_ATTACH_FILTER = 0x8914, 0x41, 0x0800, 26
# Keeps a packet if its destination is not 127.x.x.x, or if it is UDP, as a look-up at a local resolver is.
_FILTER = [
    (0x30, 0, 0, 16),
    (0x15, 0, 2, 127),
    (0x30, 0, 0, 9),
    (0x15, 0, 1, 17),
    (6, 0, 0, 200),
    (6, 0, 0, 0),
]


def route_everything_to_loopback():
    assert {name for _, name in socket.if_nameindex()} <= {"lo", "sit0", "tunl0", "ip6tnl0"}, "not sealed"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    # The netlink message for `ip route add local default dev lo`.
    route = struct.pack("8BI", socket.AF_INET, 0, 0, 0, 255, 3, 254, 2, 0) + struct.pack("HHI", 8, 4, 1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(route), 24, 0x605, 1, 0) + route)
        assert struct.unpack_from("i", netlink.recv(4096), 16) == (0,)


def start_capture():
    capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_IP))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _FILTER))
    described = struct.pack("HP", len(_FILTER), ctypes.addressof(program))
    capture.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)
    capture.setblocking(False)
    return capture


def captured(capture):
    found = set()
    try:
        while packet := capture.recv(200):
            found.add(socket.inet_ntoa(packet[16:20]))
    except BlockingIOError:
        pass
    return sorted(found)


def main(run_dir):
    route_everything_to_loopback()
    capture = start_capture()
    with socket.create_server((CONTROL, 0)) as listener, socket.create_connection(listener.getsockname()):
        pass
    report = {"control": captured(capture)}
    report["demo"] = kernelsweep("run", f"run_dir={run_dir}", env={"CUDA_VISIBLE_DEVICES": ""})
    with Provider(playback([call("get_gpu_specs")])) as provider:
        kernelsweep(
            "resume", run_dir, "models.real.id=openai/gpt-4o", f"models.real.api_base={provider.api_base}"
        )
    counters = dict(line.split() for line in _read("/proc/net/snmp6").splitlines())
    report |= {
        "sweep": captured(capture),
        "ipv6": int(counters.get("Ip6OutNoRoutes", 0)),
        "asked": provider.count,
    }
    print(json.dumps(report))


def _read(path):
    return Path(path).read_text() if Path(path).exists() else ""


if __name__ == "__main__":
    main(sys.argv[1])
