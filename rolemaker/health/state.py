"""What a process knows of its groups and waits, and what it tells others who ask."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from rolemaker.errors import RoleMakerError


class Departure(NamedTuple):
    """A peer's word that it will not come again."""

    finished: dict[str, int]  # its last complete call in each group
    how: str
    is_failure: bool
    takes_effect: float  # sent as a delay, so that its own traceback is the one shown


class Revocation(NamedTuple):
    """Why a group can no longer be used, from call ``number`` on."""

    number: int
    error: RoleMakerError
    takes_effect: float = 0.0


@dataclass(eq=False)
class GroupState:
    """The state of one group. It may hear from peers before this process names the group."""

    key: str
    name: str = ""
    members: tuple[int, ...] = ()
    entered: int = 0  # collectives begun here
    finished: int = 0
    retries: int = 0  # of those, the ones that were begun again without the user's asking
    is_closed: bool = False
    breakdown: Revocation | None = None
    departures: dict[int, Departure] = field(default_factory=dict)


class Work:
    """One call's waiting. A collective has a ``number``; a receive has an ``address``.

    One is made for every call, so all that only long waits need has a default on the class.
    """

    address: Hashable = None
    peers: Collection[int] = ()  # for a message: who could end the wait
    arrived: Callable[[], Collection[int]] | None = None  # members known to be here without asking
    silence_limit = math.inf  # for how long ``peers`` may leave every question unanswered
    advice = "Each send needs a receive with the same tag, before either side leaves."
    silence = 0.0  # seconds without an answer so far, less any for which this process was stopped
    looked_at = 0.0
    line = ""
    next_look = 0.0
    look: "Probe | None" = None
    last_look: "dict[int, Status] | None" = None
    roll_call: "Probe | None" = None
    unheard: Set[int] = frozenset()  # absentees that did not answer the last look
    has_warned = False
    verdict: RoleMakerError | None = None

    def __init__(
        self, channel: GroupState, call: str, timeout: float, number: int = 0, started: float = 0.0
    ) -> None:
        self.channel = channel
        self.call = call
        self.timeout = timeout
        self.number = number
        self.started = started or time.monotonic()

    @property
    def label(self) -> str:
        return self.call if "." in self.call else f"{self.channel.name}.{self.call}"

    @property
    def position(self) -> str:
        """Which of the user's calls this is. A group's own first call sets it up."""
        return f"(call {max(1, self.number - 1 - self.channel.retries)} on this group)"


class WaitStatus(NamedTuple):
    """A wait as other processes see it."""

    started: float  # on its own clock; tells one wait from the next
    waited: float
    key: str
    label: str
    number: int
    peer_bits: int  # a set of ranks that stays small in a job of thousands
    may_end_alone: bool  # timed, answered already, or only moving data
    has_warned: bool
    line: str

    @property
    def peers(self) -> list[int]:
        return [rank for rank, bit in enumerate(bin(self.peer_bits)[:1:-1]) if bit == "1"]

    @property
    def subject(self) -> tuple[str, str, int, int]:
        """Equal for processes that wait for the same thing."""
        return (self.key, "" if self.number else self.label, self.number, self.peer_bits)


class Status(NamedTuple):
    """A process's answer to "where are you?"."""

    waits: tuple[WaitStatus, ...]
    is_all_waiting: bool  # every user thread is in one of ``waits``
    entered: dict[str, int]
    sent: dict[int, int]
    received: dict[int, int]
    idle: float  # seconds since it last began a call or sent a message
    line: str

    def has_entered(self, key: str, number: int) -> bool:
        return self.entered.get(key, 0) >= number


@dataclass(eq=False)
class Probe:
    """One round of asking peers for their status."""

    asked: set[int]
    closes: float
    answers: dict[int, Status] = field(default_factory=dict)

    @property
    def is_over(self) -> bool:
        return self.asked <= self.answers.keys() or time.monotonic() >= self.closes
