"""The messenger's compiled ``post`` and ``poll``, which must do just what the Python ones do."""

import functools
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from interrupting import EachPlace

from rolemaker import RoleMakerError
from rolemaker._util import compiled
from rolemaker.transport import messenger, packets
from rolemaker.transport.message import CONTROL, Message, Outgoing
from rolemaker.transport.wire import MemoryNetwork

ADDRESS, POLLS = (2**63 - 1, -5), range(2)


@pytest.fixture
def wires():
    return MemoryNetwork(2).wires


@pytest.fixture(params=["Python", "compiled"])
def pair(request, wires, monkeypatch):
    """A sender and a receiver, with the stream between them open."""
    if request.param == "Python":
        monkeypatch.setattr(messenger, "core", None)
    elif not compiled.core:
        pytest.skip("needs the extension")
    sender, receiver = (messenger.Messenger(wire, {}) for wire in wires)
    sender.post(1, (CONTROL, 0), b"")
    assert receiver.poll((CONTROL, 0), 0, [], POLLS)
    return sender, receiver


def take_all(receiver, address):
    taken = []
    for _ in range(10):
        receiver.poll(address, 0, taken, POLLS)
    return taken


def test_the_wire_format(pair, wires):
    (sender, receiver), taken = pair, []
    packet = packets.HEAD.pack(*ADDRESS, 304, 4, 0, *packets.NO_PAYLOAD) + b"head" + b"x" * 300
    assert sender.post(1, ADDRESS, b"head", b"x" * 300)
    assert list(wires[1].unmatched[0, 0]) == [packet]
    assert receiver.poll(ADDRESS, 0, taken, POLLS)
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
    assert (sender.activity, receiver.activity) == (6, 6)  # the receiver took the opening one too
    assert (sender.message_counts(), receiver.message_counts()) == (({1: 6}, {}), ({}, {0: 6}))


def test_a_packet_that_mpi_has_not_taken_is_kept_until_it_is(pair):
    sender, answers = pair[0], [True, True, False, False]
    sender._streams.outbound[1].isend = lambda *_: SimpleNamespace(Test=answers.pop)
    assert not any(sender.post(1, ADDRESS, b"", b"", POLLS) for _ in range(2))
    assert sender.backlog(1) == 2 and sender.has_sends_pending() and sender.is_transferring()
    assert sender.flush(1, POLLS)
    assert not (sender.backlog(1) or sender.has_sends_pending() or sender.is_transferring())


def test_nothing_goes_to_a_peer_that_is_gone_and_a_closed_messenger_takes_nothing(pair):
    sender, receiver = pair
    sender.post(1, ADDRESS, b"dropped")
    sender.stop_sending_to(1)
    sender.post(1, ADDRESS, b"not sent")
    receiver.close()
    assert sender.message_counts()[0] == {1: 1}
    assert not take_all(receiver, ADDRESS)


def test_a_poll_within_another_is_refused_and_an_error_leaves_no_lock_held(pair):
    sender, receiver = pair
    stream, poll = receiver._streams.inbound[0], lambda *_: receiver.poll(ADDRESS, 0, [], POLLS)
    irecv, stream.irecv = stream.irecv, poll
    with pytest.raises(RoleMakerError, match="from a signal handler"):
        poll()
    stream.irecv = irecv
    sender.post(1, ADDRESS, b"")
    assert poll()
    assert not receiver.lock._is_owned()


def test_slow_polls_do_not_keep_the_lock_from_the_thread_that_answers_peers(pair):
    (sender, receiver), many, tests = pair, range(128), []
    slow = SimpleNamespace(Test=lambda: tests.append(time.sleep(0.002)) or False)
    receiver._streams.inbound[0].irecv = sender._streams.outbound[1].isend = lambda *_: slow
    assert not receiver.poll(ADDRESS, 0, [], many)
    assert not sender.post(1, ADDRESS, b"", b"", many)
    assert not sender.flush(1, many)
    assert len(tests) == 3


def test_an_interrupt_neither_loses_nor_repeats_a_message(pair):
    sender, receiver = pair
    tracer = EachPlace("transport/packets.py", "transport/streams.py", "transport/messenger.py")
    taken, count = [], 200
    for number in range(count):
        while sender.message_counts()[0].get(1, 0) == number:
            tracer.interrupts(functools.partial(sender.post, 1, ADDRESS, b"%d" % number))
        if number % 2:  # which may leave the packet delivered, but not yet marked as read
            tracer.interrupts(functools.partial(receiver.progress, 0))
        for _ in range(3):
            while tracer.interrupts(functools.partial(receiver.poll, ADDRESS, 0, taken, POLLS)):
                pass
    assert [int(message.header) for message in taken] == list(range(count))
    assert receiver.message_counts()[1] == {0: count}
    assert 30 < len(tracer.places) < count


def test_no_reference_is_leaked(pair):
    sender, receiver = pair

    def blocks_after(count):
        for _ in range(count):
            sender.post(1, ADDRESS, b"head", b"body")
            assert receiver.poll(ADDRESS, 0, [], POLLS)
        return sys.getallocatedblocks()

    before = blocks_after(500)
    assert blocks_after(2000) - before < 500
