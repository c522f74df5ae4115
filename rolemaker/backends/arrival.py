"""The arrival round over MPI: one message for each of log2(members) steps (Bruck's all-gather)."""

import marshal
from collections.abc import Sequence

from rolemaker.backends.base import Member
from rolemaker.transport.message import Message

DISAGREED = -1  # in place of a fingerprint, from one who has seen two that differ
_DISAGREED = DISAGREED.to_bytes(8, "little", signed=True)


class Arrival:
    """Among ``ranks``: all of a group's members, or one leader for each host."""

    def __init__(self, member: Member, ranks: Sequence[int]) -> None:
        self._context, self._group_id, self._work = member.context, member.group.id, member.work
        self._messenger = member.context.messenger
        count, self._index = len(ranks), ranks.index(member.context.rank)
        distances = [1 << bit for bit in range((count - 1).bit_length())]
        self._steps = [  # whom to send to, whom to hear from, and how many records
            (ranks[self._index - far], (ranks[(self._index + far) % count],), min(far, count - far))
            for far in distances
        ]
        self._rounds = 0

    def check_in(self, fingerprint: int, record: bytes) -> list[bytes] | None:
        """Every member's record, of any size, or None if fingerprints differ."""
        messenger, records, slow = self._messenger, [record], []
        header = fingerprint.to_bytes(8, "little", signed=True)
        self._rounds += 1
        address = (self._group_id, -self._rounds)
        for dest, sources, count in self._steps:
            body = record if count == 1 else marshal.dumps(records[:count], 2)
            if not messenger.post(dest, address, header, body):
                slow.append(dest)
            taken: list[Message] = []
            self._context.take_message(address, sources, taken, self._work)
            if taken[0].header != header:
                header = _DISAGREED
            records += (bytes(taken[0].eager),) if count == 1 else marshal.loads(taken[0].eager)
        if slow:  # the caller may go on to compute, and then MPI would move nothing
            self._flush(slow)
        if header == _DISAGREED:
            return None
        return records[-self._index :] + records[: -self._index] if self._index else records

    def barrier(self, fingerprint: int) -> bool:
        return self.check_in(fingerprint, b"") is not None

    def _flush(self, peers: Sequence[int]) -> None:
        def is_out() -> bool:
            return not any(map(self._messenger.backlog, peers))

        if not all(map(self._context.flushes_soon, peers)):
            self._context.wait(self._work(), is_out, peers, is_moving_data=True)
