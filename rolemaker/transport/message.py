"""What a message is, and how it is cut into packets and pieces.

A message is an address, a header and any number of buffers. The header and the small buffers travel
eagerly, in packets. Each large buffer is payload: MPI moves it in pieces, once the receiver has
said where it goes.
"""

from collections.abc import Collection, Iterable, Sequence

from rolemaker.transport.wire import Bytes, Request

Address = tuple[int, int]  # a group's id and a tag

# Reserved group ids. Control messages are news of the job, and do not count as progress.
CONTROL, FRAGMENT, RECEIPT, SEAL = -1, -2, -3, -4

EAGER_BYTES = 64 << 10  # the limit for all of a message's eager buffers together
_ALWAYS_EAGER = 8 << 10  # a buffer this small costs less to copy than to transfer on its own
PIECE = 2 << 20  # far below the 2 GiB of an MPI without large counts, and small enough to pipeline


class Transfer:
    """MPI requests that are started together, and the buffers that must outlive them."""

    peers: Collection[int] = ()  # the transfer is abandoned if any of these dies
    later: Iterable[Request] | None = None  # lazy requests, to start once the others are done

    def __init__(self, buffers: Sequence[object] = ()) -> None:
        self.buffers = buffers
        self.requests: list[Request] = []
        self.finished = 0  # how many of the requests are complete
        self.is_started = False
        self.is_done = False


class Outgoing(Transfer):
    """A message to send. It is done once the receiver has asked for the payload and has all of it.

    A *borrowed* payload is read straight from the caller's memory, which the caller may change
    after giving up the send. So the receiver waits for a *seal*: a second message that either
    confirms the payload or brings a copy to use in its place.
    """

    def __init__(
        self,
        dest: int,
        address: Address,
        header: bytes,
        buffers: Sequence[Bytes],
        is_borrowed: bool = False,
    ) -> None:
        eager, self.payload = divide(buffers)
        super().__init__()
        self.dest, self.address, self.header, self.peers = dest, address, header, (dest,)
        self.eager = b"".join(eager)  # type: ignore[arg-type]
        self.tag = 0
        self.unsent: list[Bytes] = []  # pieces that are still being made, or are deferred
        self.is_deferred = False  # MPI gets the pieces only once the receiver has asked for them
        self.needs_seal = is_borrowed and bool(self.payload)
        self.seal: Outgoing | None = None
        self.is_taken: bool | None = None  # False if the receiver dropped it

    def copy_payload(self) -> None:
        """Copy the payload before the send starts, so that the caller may change its arrays."""
        self.payload = [buffer.copy() for buffer in self.payload]


class Incoming(Transfer):
    """The receiving of a message's payload."""

    def __init__(self, source: int, tag: int, pieces: int, needs_seal: bool) -> None:
        super().__init__()
        self.source, self.tag, self.pieces, self.peers = source, tag, pieces, (source,)
        self.needs_seal = needs_seal
        self.seal: Message | None = None
        self.is_dropped = False


class Message:
    """A message that has arrived. ``csrc/packets.c`` also creates these, and sets every field."""

    __slots__ = ("eager", "header", "is_delivered", "payload", "result", "source")

    def __init__(
        self, source: int, header: bytes, eager: bytearray, payload: Incoming | None
    ) -> None:
        self.source = source
        self.header = header
        self.eager = eager  # the small buffers, joined
        self.payload = payload
        self.is_delivered = False
        self.result: object = None  # what the receiver is filling from this message


def divide(buffers: Sequence[Bytes]) -> tuple[list[Bytes], list[Bytes]]:
    """Split buffers into eager ones and payload. Only sizes decide, so both ends agree."""
    eager, payload, total = [], [], 0
    for buffer in buffers:
        if buffer.size <= _ALWAYS_EAGER or total + buffer.size <= EAGER_BYTES:
            eager.append(buffer)
            total += buffer.size
        else:
            payload.append(buffer)
    return eager, payload


def pieces_of(payload: Sequence[Bytes]) -> list[Bytes]:
    return [buffer[at : at + PIECE] for buffer in payload for at in range(0, buffer.size, PIECE)]
