"""The interface of a rendezvous."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

from rolemaker.errors import RendezvousError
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


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=True).encode()


def decode(data: bytes, **fields: Any) -> dict[str, Any]:
    """A JSON object that has each of ``fields`` with the given type."""
    try:
        value = json.loads(data)
        if all(isinstance(value[name], kind) for name, kind in fields.items()):
            return dict(value)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise RendezvousError(
        f"The store holds {data!r:.80}, which this version of rolemaker did not write. "
        "Use another job id, or clear the store."
    )
