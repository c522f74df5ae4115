"""Flow control for small messages, so that a sender cannot fill a slow receiver's memory."""

import functools
import math
from collections.abc import Callable

from rolemaker.collectives.point_to_point import PointToPoint
from rolemaker.transport.message import Message

UNRECEIVED_BYTES = 64 << 20  # a sender waits once a peer has this much unreceived on one group
_STEP = UNRECEIVED_BYTES // 8  # a receiver reports each time that it has taken this much
_MESSAGE_COST = 256  # the receiver's memory for one message, besides its value


class Account:
    """The credit with one peer. It keeps running totals, so a repeated report is harmless."""

    __slots__ = ("_report", "_reported", "_sent", "_taken", "limit")

    def __init__(self, report: Callable[[bytes], object], limit: float) -> None:
        self.limit = limit  # for the total that is sent
        self._report = report
        self._sent = self._taken = self._reported = 0

    def note_sent(self, nbytes: int) -> None:
        self._sent += nbytes + _MESSAGE_COST

    def may_send(self) -> bool:
        return self._sent <= self.limit

    def note_taken(self, nbytes: int) -> None:
        self._taken = total = self._taken + nbytes + _MESSAGE_COST
        if total - self._reported >= _STEP:
            self._report(b"%d" % total)
            self._reported = total


class Credits(dict[int, Account]):
    """The accounts by peer, each opened when it is first used."""

    def __init__(self, peers: PointToPoint) -> None:
        self._messenger, self._address = peers.messenger, peers.address("credit")
        self._messenger.subscribe(self._address, self._note_report)

    def __missing__(self, peer: int) -> Account:
        report = functools.partial(self._messenger.post, peer, self._address)
        return self.setdefault(peer, Account(report, self._allowance(peer)))

    def _allowance(self, peer: int) -> float:
        """Sends to oneself have no limit, since that wait could never end."""
        return math.inf if peer == self._messenger.rank else UNRECEIVED_BYTES + _STEP

    def _note_report(self, message: Message) -> None:
        self[message.source].limit = int(message.header) + self._allowance(message.source)
