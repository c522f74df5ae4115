"""The two ends of a stream of packets, and the usual case: a message that is one packet.

``csrc/packets.c`` does what the functions here do, on the same fields.
"""

import itertools
import struct
import time
from collections.abc import Callable

from rolemaker._util.interrupts import END
from rolemaker.transport.message import CONTROL, Address, Message
from rolemaker.transport.wire import PACKET_TAG, Request, Wire

# Address, bytes in this packet, bytes of header, fragments sent before this packet, and the
# payload's MPI tag, count of pieces and whether it is borrowed.
HEAD = struct.Struct("<qqIIIII?")
NO_PAYLOAD = (0, 0, False)

ONCE = range(1)
# Polling holds the messenger's lock, so no peer is answered meanwhile. On a busy host, where MPI
# yields the core in each poll, a hundred polls can take a second.
_LONGEST_POLLING = 1e-3
ALWAYS_PACKET_TAG = itertools.repeat(PACKET_TAG)
_HEAD_BYTES, _pack, _unpack = HEAD.size, HEAD.pack, HEAD.unpack_from


class Outbound:
    """The stream to one peer."""

    __slots__ = ("count", "dest", "isend", "requests")

    def __init__(self, wire: Wire, dest: int) -> None:
        self.dest, self.isend = dest, wire.isend
        self.count = 0  # messages sent, not counting control messages
        self.requests: list[Request] = []  # for packets that MPI may not have taken yet


class Inbound:
    """The stream from one peer, which has a receive of its own.

    MPICH 5.0 over TCP loses messages to a receive that is posted for any source.
    """

    __slots__ = ("buffer", "count", "irecv", "is_read", "latest", "request", "source")

    request: Request  # once a receive has been posted

    def __init__(self, wire: Wire, source: int, count: int) -> None:
        self.source, self.irecv = source, wire.irecv
        self.count = count  # messages received, not counting control messages
        self.buffer = bytearray(wire.packet_bytes)
        self.is_read = True  # the buffer is free; the next poll posts a receive, as it waits anyway
        # The message being delivered, kept in case of an interrupt.
        self.latest: Message | None = None

    def post_receive(self) -> None:
        receive = map(self.irecv, (self.buffer,), (self.source,), ALWAYS_PACKET_TAG)
        (self.request,), self.is_read = receive, False


def completes(test: Callable[[], bool], polls: range) -> bool:
    """Whether ``test`` succeeds within ``polls`` calls and ``_LONGEST_POLLING`` seconds."""
    until = time.monotonic() + _LONGEST_POLLING
    for _ in polls:
        if test():
            return True
        if time.monotonic() > until:
            break
    return False


def send_packet(
    stream: Outbound, address: Address, header: bytes, eager: bytes, polls: range
) -> bool:
    """Send a message that fits one packet. True if MPI takes it within ``polls``."""
    (group, tag), split, requests = address, len(header), stream.requests
    packet = _pack(group, tag, split + len(eager), split, 0, 0, 0, False) + header + eager
    send = map(stream.isend, (packet,), (stream.dest,), ALWAYS_PACKET_TAG)
    requests[END], stream.count = send, stream.count + (group != CONTROL)
    return is_flushed(requests, polls)


def is_flushed(requests: list[Request], polls: range) -> bool:
    """Whether the send just started is the only pending one, and completes within ``polls``.

    If so, it is removed from ``requests``.
    """
    if len(requests) == 1 and completes(requests[0].Test, polls):
        if requests and not requests[-1]:  # unless a signal handler has just sent another
            del requests[:]
        return True
    return False


def take_packet(stream: Inbound, address: Address, taken: list[Message], polls: range) -> bool:
    """Poll for the next packet. If it is a whole message for ``address``, add that to ``taken``.

    Any other packet is left unread.
    """
    if stream.is_read:
        stream.post_receive()
    if not completes(stream.request.Test, polls):
        return False
    buffer = stream.buffer
    group, tag, length, split, fragments, _, pieces, _ = _unpack(buffer)
    if (group, tag) != address or fragments or pieces or stream.latest:
        return False
    middle, end = _HEAD_BYTES + split, _HEAD_BYTES + length
    message = Message(stream.source, bytes(buffer[_HEAD_BYTES:middle]), buffer[middle:end], None)
    count = stream.count + (group != CONTROL)
    taken[END], stream.count, stream.is_read = (message,), count, True
    return True
