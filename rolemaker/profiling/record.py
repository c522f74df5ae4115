"""What one process has recorded, as it is handed to the process that writes the profile."""

import enum
from typing import NamedTuple

from rolemaker.profiling.call_log import Array


class Category(enum.IntEnum):
    COLLECTIVE = enum.auto()
    MESSAGE = enum.auto()  # a send or receive, a client's call, or a wait for a request
    WORK = enum.auto()  # a span, or a server's handling of a request
    BACKGROUND = enum.auto()  # a non-blocking collective, while its caller goes on


SPANS = "span"  # in place of a group's name


class Kind(NamedTuple):
    """Calls that are counted together."""

    category: Category
    group: str
    call: str
    peers: tuple[int, ...] = ()  # the world ranks that could keep such a call waiting
    peer_name: str = ""  # of a message's other end, or of the client that a server answers

    @property
    def label(self) -> str:
        return f"span {self.call!r}" if self.group == SPANS else f"{self.group}.{self.call}"

    @property
    def holds_up_caller(self) -> bool:
        return self.category in (Category.COLLECTIVE, Category.MESSAGE)

    @property
    def is_only_a_wait(self) -> bool:
        """For a request, or on a server for the next request."""
        return self.category != Category.WORK and self.call.endswith(("wait", "wait_any"))


class Unfinished(NamedTuple):
    """A call or span that was under way when the record was taken."""

    group: str
    call: str
    began: float
    thread: int


class Record(NamedTuple):
    began: float  # when the process connected
    taken: float
    main_thread: int
    kinds: list[Kind]
    totals: Array  # one for each kind
    events: Array
    dropped: int  # events that the ring has overwritten
    unfinished: list[Unfinished]
    own_cpu: float = 0.0  # processor time outside calls
    in_calls: float = 0.0  # seconds that the thread which connected spent in calls
    queued: float = 0.0  # for which its main thread could have run, but had no core

    @property
    def elapsed(self) -> float:
        """Until the end of its last call, since later work keeps nobody waiting."""
        return float(self.events["ended"].max()) - self.began if len(self.events) else 0.0

    @property
    def own_time(self) -> float:
        """The part of ``elapsed`` that the process spent outside calls."""
        return max(0.0, self.elapsed - self.in_calls)
