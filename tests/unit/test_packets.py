"""The compiled and the Python functions for one-packet messages, which must be interchangeable."""

import functools
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from interrupting import EachPlace

from rolemaker._util import compiled
from rolemaker.transport import messenger, packets, streams
from rolemaker.transport.message import CONTROL, Message, Outgoing
from rolemaker.transport.messenger import Messenger
from rolemaker.transport.wire import MemoryNetwork

ADDRESS, POLLS = (2**63 - 1, -5), range(2)


@pytest.fixture
def in_python(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(compiled, "core", None)
        return SimpleNamespace(**runpy.run_path(packets.__file__))


@pytest.fixture(params=["Python", "compiled"])
def version(request, in_python):
    if request.param == "compiled" and not compiled.core:
        pytest.skip("needs the extension")
    return in_python if request.param == "Python" else compiled.core


@pytest.fixture
def pair(version, monkeypatch):
    monkeypatch.setattr(streams, "send_packet", version.send_packet)
    monkeypatch.setattr(messenger, "take_packet", version.take_packet)
    return [Messenger(wire, {}) for wire in MemoryNetwork(2).wires]


def take_all(receiver, address):
    taken = []
    for _ in range(10):
        receiver.poll(address, 0, taken, POLLS)
    return taken


def test_both_versions_use_one_wire_format(version):
    wires, taken = MemoryNetwork(2).wires, []
    packet = packets.HEAD.pack(*ADDRESS, 304, 4, 0, *packets.NO_PAYLOAD) + b"head" + b"x" * 300
    assert version.send_packet(packets.Outbound(wires[0], 1), ADDRESS, b"head", b"x" * 300)
    assert list(wires[1].unmatched[0, 0]) == [packet]
    assert version.take_packet(packets.Inbound(wires[1], 0, 0), ADDRESS, taken, POLLS)
    expected = Message(0, b"head", bytearray(b"x" * 300), None)
    for field in Message.__slots__:
        assert repr(getattr(taken[0], field)) == repr(getattr(expected, field))


def test_every_kind_of_message_keeps_its_place_and_is_counted(pair):
    sender, receiver = pair
    sender.post(1, ADDRESS, b"first")
    sender.post(1, (ADDRESS[0], 5), b"another tag")
    sender.post(1, (7, ADDRESS[1]), b"another group")
    sender.post(1, (CONTROL, 1), b"not counted")
    sender.post(1, ADDRESS, b"fragments", bytes(9000))
    sender.start(Outgoing(1, ADDRESS, b"payload", [np.zeros(1 << 17, np.uint8)]))
    sender.post(1, ADDRESS, b"", b"last")
    assert [(m.header, len(m.eager), bool(m.payload)) for m in take_all(receiver, ADDRESS)] == [
        (b"first", 0, False),
        (b"fragments", 9000, False),
        (b"payload", 0, True),
        (b"", 4, False),
    ]
    assert [m.header for m in take_all(receiver, (7, ADDRESS[1]))] == [b"another group"]
    assert (sender.positions(), receiver.positions()) == (({1: 6}, {}), ({}, {0: 6}))


def test_a_packet_that_mpi_has_not_taken_is_kept_until_it_is(version):
    wire, answers = MemoryNetwork(2).wires[0], [False]
    wire.isend = lambda *_: SimpleNamespace(Test=answers.pop)
    stream = packets.Outbound(wire, 1)
    assert not any(version.send_packet(stream, ADDRESS, b"", b"") for _ in range(2))
    assert len(stream.requests) == stream.count == 2


def test_an_interrupt_neither_loses_nor_repeats_a_message(pair):
    sender, receiver = pair
    tracer = EachPlace("transport/packets.py", "transport/streams.py", "transport/messenger.py")
    taken, count = [], 200
    for number in range(count):
        while sender.positions()[0].get(1, 0) == number:
            tracer.interrupts(functools.partial(sender.post, 1, ADDRESS, b"%d" % number))
        if number % 2:  # which may leave the packet delivered, but not yet marked as read
            tracer.interrupts(functools.partial(receiver.progress, 0))
        for _ in range(3):
            while tracer.interrupts(functools.partial(receiver.poll, ADDRESS, 0, taken, POLLS)):
                pass
    assert [int(message.header) for message in taken] == list(range(count))
    assert receiver.positions()[1] == {0: count}
    assert 50 < len(tracer.places) < count


def test_no_reference_is_leaked(pair):
    sender, receiver = pair

    def blocks_after(count):
        for _ in range(count):
            sender.post(1, ADDRESS, b"head", b"body")
            assert receiver.poll(ADDRESS, 0, [], POLLS)
        return sys.getallocatedblocks()

    before = blocks_after(500)
    assert blocks_after(2000) - before < 500
