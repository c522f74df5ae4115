"""The interface of a rendezvous."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar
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
    bootstrap_store_info: Any = None
    """For handlers in torch's form. The built-in ones leave it out."""


def _in_either_order(init: Callable[..., None]) -> Callable[..., None]:
    """Torch's ``RendezvousInfo`` takes the store first."""

    @functools.wraps(init)
    def wrapper(info: RendezvousInfo, *arguments: Any, **keywords: Any) -> None:
        if arguments and not isinstance(arguments[0], Integral):
            names = ("store", "rank", "world_size", "bootstrap_store_info")
            return init(info, **dict(zip(names, arguments, strict=False)), **keywords)
        return init(info, *arguments, **keywords)

    return wrapper


RendezvousInfo.__init__ = _in_either_order(RendezvousInfo.__init__)  # type: ignore[method-assign]


class RendezvousHandler(ABC):
    """One member's side of a rendezvous. As a context manager, it shuts down at the end."""

    use_agent_store = False
    """Read by torch. False, since the launcher's children always start a store of their own."""

    _backend_and_run_id = ("", "")  # noted by whoever makes the handler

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

    def shutdown(self) -> bool | None:  # noqa: B027 (optional)
        """Let go of threads, connections and ports. The built-in handlers return True."""

    def is_closed(self) -> bool:
        """Whether the run has ended, by ``set_closed()`` here or on another member."""
        return False

    def num_nodes_waiting(self) -> int:
        """How many other members wait for this one to meet again."""
        return 0

    def get_backend(self) -> str:
        """The name of the backend that made this handler."""
        return self._backend_and_run_id[0]

    def get_run_id(self) -> str:
        """The job's id."""
        return self._backend_and_run_id[1]

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def note_request(handler: RendezvousHandler, backend: str, run_id: str) -> None:
    """Record what ``get_backend()`` and ``get_run_id()`` are to return."""
    vars(handler)["_backend_and_run_id"] = backend, run_id


def job_prefix(run_id: str) -> str:
    """Where the keys of one job lie in a store."""
    return "rolemaker-" + quote(run_id, safe="")
