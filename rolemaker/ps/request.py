"""One call of a client, as ops and arrays for the servers."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from rolemaker.collectives.buffers import Array
from rolemaker.collectives.point_to_point import Work
from rolemaker.ps import packing
from rolemaker.ps.engine import Op
from rolemaker.ps.packing import Packed, Spec
from rolemaker.transport.message import Incoming, Message, Outgoing
from rolemaker.transport.wire import Bytes


class Reply:
    answer: bytes | None = None  # the pickled result of the last op
    arrays: Sequence[Any] = ()  # those pulled. None for one that was written to the arena
    buffers: Sequence[Bytes] = ()  # for the message's payload

    def __init__(self, message: Message, step: int) -> None:
        """``step`` is the server's."""
        self.message, self.step = message, step
        self.block: Any = message.eager


class Request:
    """Each of its ``servers`` gets the same ops, with its own share of each array."""

    id = -1  # until it is certain to be sent
    work: Work | None = None  # for all its waits, once it has had to wait
    pushes = pulls = ends_step = is_change = is_prepared = False
    is_untimed = False  # the caller has no deadline, so MPI may write to its arrays
    has_callers_memory = False  # some of the arrays are the caller's own
    is_borrowed = False  # the caller waits while any such arrays are read
    has_lent_out = False  # a reply may be received straight into the caller's array
    is_wanted = True
    nbytes = 0  # of the arrays that it has sent and received so far
    sends: tuple[Outgoing, ...] = ()  # the messages that have a payload
    incoming: tuple[Incoming, ...] = ()  # the replies' payloads
    arrays: Sequence[list[Array | Spec]] = ()  # by server
    in_arena: tuple[Array, ...] = ()  # the arrays that its specs stand for
    # The buffers that pulled arrays are received into, keyed by the array's index in the replies.
    recvbufs: Mapping[int, Sequence[Array]] = {}  # one slice for each server
    arena_recvbufs: Sequence[dict[int, Spec]] = ()  # by server: those that it writes directly

    def __init__(
        self, call: str, timeout: float | None, servers: Sequence[int], ops: list[Op]
    ) -> None:
        self.call, self.timeout, self.servers, self.ops = call, timeout, servers, ops
        self.replies: dict[int, Reply] = {}  # by server

    def packed(self, server: int) -> Packed:
        layout, block, large = packing.pack(self.arrays[server] if self.arrays else ())
        recvbufs = self.arena_recvbufs[server] if self.in_arena else None
        return packing.encode((self.ops, layout, recvbufs)), block, large, layout[2]

    def result(self) -> Any:
        """What the request pulled. Call this once it is done."""

    def has_all_payloads(self) -> bool:
        return all(payload.is_done for payload in self.incoming)

    def is_answered(self) -> bool:
        return len(self.replies) == len(self.servers)

    def is_done(self) -> bool:
        return self.is_answered() and self.has_all_payloads()

    def answers(self) -> list[Any]:
        """Each server's result of the last op."""
        pickles = (self.replies[server].answer for server in self.servers)
        return [each and pickle.loads(each) for each in pickles]

    def step(self) -> int:
        """The latest step that all its servers had begun when they replied."""
        return min([reply.step for reply in self.replies.values()])
