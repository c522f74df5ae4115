"""What a process answers when it is asked where it is."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class WaitStatus(NamedTuple):
    """A waiting ``Work`` as other processes see it."""

    started: float  # on its own clock; tells one wait from the next
    waited: float
    key: str
    label: str
    number: int
    peer_bits: int  # a set of ranks that stays small in a job of thousands
    may_end_alone: bool  # timed, answered already, or only moving data
    warnings: frozenset[str]  # the kinds that have been logged about it
    line: str
    arrived_bits: int = 0  # members that it knows to be in the call, whether they answer or not
    departed: tuple[tuple[int, str], ...] = ()  # some that could have ended it, and how they left

    @property
    def peers(self) -> list[int]:
        return ranks_of(self.peer_bits)

    @property
    def subject(self) -> tuple[str, str, int, int]:
        """Equal for processes that wait for the same thing."""
        if self.number:
            return self.key, "", self.number, 0
        return self.key, self.label, 0, self.peer_bits


class Status(NamedTuple):
    waits: tuple[WaitStatus, ...]
    is_all_waiting: bool  # every active thread is in one of ``waits``
    entered: dict[str, int]  # by group
    sent: dict[int, int]  # by peer, the serial number of the last message
    received: dict[int, int]
    idle: float  # seconds since it last began a call or sent a message
    line: str
    is_main_waiting: bool = False  # the main thread is in one of ``waits``, or is not active
    queued: frozenset[str] = frozenset()  # groups on which it has non-blocking collectives to make
    history: str = ""  # its last calls
    span: str = ""  # the innermost that its main thread is in
    waiting_share: float = 0.0  # of its run so far
    stacks: str = ""  # only if they were asked for

    def has_entered(self, key: str, number: int) -> bool:
        return self.entered.get(key, 0) >= number


Snapshot = Mapping[int, Status]  # the answers to one probe, by rank


def bits_of(ranks: Iterable[int]) -> int:
    return sum(1 << rank for rank in ranks)


def ranks_of(bits: int) -> list[int]:
    return [rank for rank, bit in enumerate(bin(bits)[:1:-1]) if bit == "1"]


def absentees(wait: WaitStatus, snapshot: Snapshot) -> list[int]:
    """Whom ``wait`` is waiting for, as far as ``snapshot`` shows."""
    if not wait.number:
        return wait.peers
    return [
        peer
        for peer in wait.peers
        if peer not in snapshot or not snapshot[peer].has_entered(wait.key, wait.number)
    ]


def culprits(rank: int, wait: WaitStatus, snapshot: Snapshot) -> set[int]:
    """The absentees from a wait of ``rank`` that are to blame for it."""
    missing = set(absentees(wait, snapshot)).difference(ranks_of(wait.arrived_bits), [rank])
    # A member that is held up in the call before is a victim too.
    behind = {
        peer
        for peer in missing & snapshot.keys()
        if any(other.number and other.key == wait.key for other in snapshot[peer].waits)
    }
    return missing - behind if wait.number else missing
