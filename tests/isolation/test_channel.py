import os
import pickle
import random
import socket
import struct
import threading

import pytest

from kernelsweep.evaluator.isolation.channel import Channel, ChannelClosed, ChannelGarbled
from kernelsweep.evaluator.isolation.memory_file import memory_file


def frame(body, size=None):
    return b"\xffKS1" + struct.pack("<I", len(body) if size is None else size) + body


@pytest.fixture
def wire():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Channel(ours), theirs


def test_a_large_message_crosses_whole():
    one, other = Channel.pair()
    message = {"text": "é\ud800" * 200_000, "infinite": float("inf")}
    sender = threading.Thread(target=one.send, args=(message,))
    sender.start()
    assert other.receive(30) == message
    sender.join()


def test_descriptors_stay_with_their_message_however_many():
    one, other = Channel.pair()
    fd = memory_file("test")
    os.write(fd, b"shared")
    one.send({"n": 1})
    one.send({}, [fd] * 300)
    assert (other.receive(5), other.take_fds()) == ({"n": 1}, [])
    assert other.receive(5) == {}
    fds = other.take_fds()
    assert [os.pread(each, 6, 0) for each in fds] == [b"shared"] * 300
    for each in (fd, *fds):
        os.close(each)


def test_descriptors_that_nobody_takes_are_closed():
    one, other = Channel.pair()
    read_end, write_end = os.pipe2(os.O_NONBLOCK)
    one.send({}, [write_end])
    one.send({})
    os.close(write_end)
    other.receive(5)
    other.receive(5)
    assert os.read(read_end, 1) == b""
    os.close(read_end)


def test_a_timeout_at_any_byte_loses_nothing(wire):
    channel, theirs = wire
    whole = frame(b'{"a": [1, 2]}')
    for cut in range(len(whole)):
        theirs.sendall(whole[:cut])
        with pytest.raises(TimeoutError):
            channel.receive(0)
        theirs.sendall(whole[cut:])
        assert channel.receive(5) == {"a": [1, 2]}


@pytest.mark.parametrize(
    "data",
    [
        b"{}",
        random.Random(0).randbytes(64),
        frame(b"[1]"),
        frame(b"\xff\xfe{"),
        frame(pickle.dumps({})),
        frame(b"[" * 50_000),
        frame(b"", size=1 << 31),
    ],
    ids=["bare", "noise", "list", "not text", "pickle", "deep", "huge"],
)
def test_anything_else_is_garbled(wire, data):
    channel, theirs = wire
    theirs.sendall(data)
    with pytest.raises(ChannelGarbled):
        channel.receive(5)


def test_a_closed_end_is_reported_both_ways(wire):
    channel, theirs = wire
    theirs.sendall(frame(b"{}")[:-1])
    theirs.close()
    with pytest.raises(ChannelClosed):
        channel.receive(5)
    with pytest.raises(ChannelClosed):
        channel.send({})


def test_a_peer_that_never_reads_cannot_hang_the_sender(wire):
    with pytest.raises(TimeoutError):
        wire[0].send({"text": "x" * (8 << 20)}, timeout=0.05)
