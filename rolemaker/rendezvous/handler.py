"""The interface of a rendezvous."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote

from rolemaker.store.base import Store

_Self = TypeVar("_Self", bound="RendezvousHandler")


@dataclass(frozen=True)
class RendezvousInfo:
    """One member's place in one generation of a job."""

    rank: int
    world_size: int
    store: Store
    """Shared by this generation's members, and empty at first."""
    generation: int = 0
    """Issued by the store, and larger than any earlier one that it remembers."""
    restart_count: int = 0
    """How many generations of this run came before."""
    is_on_one_host: bool = False


class RendezvousHandler(ABC):
    """One member's side of a rendezvous. A context manager that shuts down at the end."""

    @abstractmethod
    def next_rendezvous(self) -> RendezvousInfo:
        """Wait until a new generation has formed with this member. Raises ``RendezvousError``."""

    def has_changed(self) -> bool:
        """Whether the members should meet again, since one was lost, added or restarted."""
        return False

    def lost_ranks(self) -> list[int]:
        """Once ``has_changed()``: the members of this generation that fell silent."""
        return []

    def set_closed(self) -> None:  # noqa: B027 (optional)
        """End the run for all: no generation follows, and members that wait are turned away."""

    def shutdown(self) -> None:  # noqa: B027 (optional)
        """Let go of threads, connections and ports."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def job_prefix(run_id: str) -> str:
    """Where the keys of one job lie in a store."""
    return "rolemaker-" + quote(run_id, safe="")
