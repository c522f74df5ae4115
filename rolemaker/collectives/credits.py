"""Flow control for small messages, so that a sender cannot fill a slow receiver's memory."""

from collections import defaultdict

from rolemaker.collectives.point_to_point import PointToPoint
from rolemaker.transport.message import Message

UNRECEIVED_BYTES = 64 << 20  # from one sender on one group, past which it waits
_STEP = UNRECEIVED_BYTES // 8  # a receiver reports each time that it has taken this much
_MESSAGE_COST = 256  # bytes that one takes at its receiver, besides its value


class Credits:
    """It counts running totals, so a report that an interrupt repeats does no harm."""

    def __init__(self, peers: PointToPoint) -> None:
        self._messenger, self._address = peers.messenger, peers.address("credit")
        self._sent: dict[int, int] = defaultdict(int)
        self._acknowledged: dict[int, int] = defaultdict(int)
        self._taken: dict[int, int] = defaultdict(int)
        self._reported: dict[int, int] = defaultdict(int)
        self._messenger.subscribe(self._address, self._note_report)

    def note_sent(self, dest: int, nbytes: int) -> None:
        self._sent[dest] += nbytes + _MESSAGE_COST

    def allow(self, dest: int) -> bool:
        return self._sent[dest] - self._acknowledged[dest] <= UNRECEIVED_BYTES + _STEP

    def note_taken(self, source: int, nbytes: int) -> None:
        self._taken[source] = total = self._taken[source] + nbytes + _MESSAGE_COST
        if total - self._reported[source] >= _STEP:
            self._messenger.post(source, self._address, b"%d" % total)
            self._reported[source] = total

    def _note_report(self, message: Message) -> None:
        self._acknowledged[message.source] = int(message.header)
