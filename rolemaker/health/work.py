"""One call in progress, and the state of the group that it is made on."""

import math
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence, Sized
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from rolemaker._util.digests import digest
from rolemaker.errors import RoleMakerError
from rolemaker.health import frames

if TYPE_CHECKING:
    from rolemaker.health.probes import Probe
    from rolemaker.transport.doorbell import Doorbell


class Departure(NamedTuple):
    """A peer's word that it will not come again."""

    finished: dict[str, int]  # its last complete call in each group
    how: str
    is_failure: bool
    takes_effect: float  # later than it was heard, if that peer has a traceback to show first


class Revocation(NamedTuple):
    """Why a group can no longer be used, from call ``number`` on."""

    number: int
    error: RoleMakerError
    takes_effect: float = 0.0


@dataclass(eq=False, slots=True)  # the warm path goes straight to the slots
class GroupState:
    """It may hear from peers before this process names the group, and so knows its members."""

    key: str
    name: str = ""
    members: tuple[int, ...] = ()
    entered: int = 0  # collectives begun here
    finished: int = 0
    retries: int = 0  # of those, the ones that were begun again without the user's asking
    shrinks: int = 0  # that are complete here
    queued: Sized = ()  # non-blocking collectives that are not done
    is_closed: bool = False
    revocation: Revocation | None = None
    departures: dict[int, Departure] = field(default_factory=dict)  # of those that closed it
    followers: set[int] = field(default_factory=set)  # have waited for this process
    followed: set[int] = field(default_factory=set)
    id: int = field(init=False)  # in the addresses of its messages

    def __post_init__(self) -> None:
        self.id = digest(self.key)


class Waiter:
    """A user's thread, for as long as it waits for requests. A context manager."""

    def __init__(self, timeout: float | None, started: float = 0.0) -> None:
        self.timeout, self.started = timeout, started or time.monotonic()
        self.thread = threading.get_ident()
        self.is_waiting = False
        self.works: dict[object, Work] = {}  # by request, for those that it checks itself

    @property
    def line(self) -> str:
        return frames.user_line(sys._current_frames().get(self.thread)) or "?"

    def __enter__(self) -> "Waiter":
        self.is_waiting = True
        return self

    def __exit__(self, *_: object) -> None:
        self.is_waiting, works, self.works = False, self.works, {}
        for work in works.values():
            work.is_waiting, work.is_ready = False, bool  # so that its request can be dropped


class Work:
    """A call that has to wait. A collective has a ``number``; a message's call has none.

    All that only long waits need has a default on the class, so that making one costs little.
    """

    # The present wait, which ``Context.wait`` sets.
    is_waiting = False
    is_ready: Callable[[], object]  # has no side effect
    peers: Collection[int] = ()  # whose move could end it
    is_moving_data = False  # the peers have done their part, and only MPI is needed
    arrived: Callable[[], Collection[int]] | None = None  # members known to be here without asking
    bell: "Doorbell | None" = None  # that it sleeps on, if not the process's own

    # For a request's work, which is a wait only while some thread waits for it.
    waiters: Sequence[Waiter] | None = None
    brief: "Callable[[Work], None] | None" = None  # brings those and the deadline up to date

    # What the caller may choose.
    sleeps_early = False  # on shared cores, sleep almost at once, and leave the core to the peers
    needs_every_peer = False  # so it fails once any has left
    advice = "Each send needs a receive with the same tag, before either side leaves."
    silence_limit = math.inf  # for how long ``peers`` may leave every probe unanswered
    committed_until = 0.0  # every member has promised to finish, whatever it says meanwhile

    # The stall detector's notes.
    line = ""
    warnings: frozenset[str] = frozenset()
    verdict: RoleMakerError | None = None
    probe: "Probe | None" = None  # its roll call, or its latest ping
    silence = 0.0  # seconds without an answer, less any for which this process was stopped
    pinged_at = 0.0

    def __init__(
        self, group: GroupState, call: str, timeout: float, number: int = 0, started: float = 0.0
    ) -> None:
        self.group = group
        self.call = call
        self.timeout = timeout
        self.number = number
        self.started = started or time.monotonic()

    @property
    def is_awaited(self) -> bool:
        waiters = self.waiters
        return self.is_waiting and (waiters is None or any(each.is_waiting for each in waiters))

    @property
    def label(self) -> str:
        return self.call if "." in self.call else f"{self.group.name}.{self.call}"

    @property
    def position(self) -> str:
        """Which of the user's calls this is. A group's own first call sets it up."""
        return f"(call {max(1, self.number - 1 - self.group.retries)} on this group)"
