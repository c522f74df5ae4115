"""One call of a client, as ops and arrays for the servers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rolemaker.collectives.buffers import Array
from rolemaker.ps.engine import Op
from rolemaker.transport.message import Message, Outgoing
from rolemaker.transport.wire import Bytes


class Reply(NamedTuple):
    step: int  # the server's
    results: list[Any]  # by op
    arrays: list[Array]
    message: Message
    buffers: list[Bytes]  # for its payload


class Request:
    """Each of its ``servers`` gets the same ops, with its own share of each array."""

    id = -1  # until it is certain to be sent
    pushes = pulls = ends_step = is_change = False
    has_callers_memory = False  # among its arrays
    is_borrowed = False  # then the caller waits while that memory is read
    has_lent_out = False  # a reply may be received straight into the caller's array
    has_payloads = False  # among the replies
    is_wanted = True

    def __init__(self, servers: Sequence[int], ops: list[Op]) -> None:
        self.servers, self.ops = servers, ops
        self.arrays: list[Sequence[Array]] = []  # each cut by server
        self.rooms: list[Sequence[Array]] = []  # likewise, for the arrays of the replies
        self.sends: list[Outgoing] = []  # the messages that have a payload
        self.replies: dict[int, Reply] = {}  # by server

    def add(self, shares: Sequence[Array]) -> int:
        """Send an array. Returns its place, by which ops refer to it."""
        self.arrays.append(shares)
        return len(self.arrays) - 1

    def has_all_payloads(self) -> bool:
        payloads = [reply.message.payload for reply in list(self.replies.values())]
        return all(payload is None or payload.is_done for payload in payloads)

    def is_done(self) -> bool:
        is_answered = len(self.replies) == len(self.servers)
        return is_answered and (not self.has_payloads or self.has_all_payloads())

    def answers(self) -> list[Any]:
        """Each server's result of the last op."""
        return [self.replies[server].results[-1] for server in self.servers]

    def step(self) -> int:
        """The latest step that all its servers had begun when they replied."""
        return min([reply.step for reply in self.replies.values()])

    def fill_rooms(self) -> None:
        """With the small arrays of the replies. The large ones were received there."""
        for server, reply in self.replies.items():
            for shares, array in zip(self.rooms, reply.arrays):  # noqa: B905
                if shares[server] is not array:
                    shares[server][...] = array
