"""Running a job over a handler in torch's form.

Such a handler gives ranks and a store, but no heartbeats, and its store may still hold the last
generation's keys. So our own dynamic membership runs inside each of its rounds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from rolemaker._util.polling import looks
from rolemaker.errors import RendezvousError, RoleMakerError
from rolemaker.rendezvous.dynamic import DynamicRendezvous
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo, note_request
from rolemaker.rendezvous.parameters import RendezvousParameters, join_timeout
from rolemaker.store import errors
from rolemaker.store.base import PrefixStore, Store

_LINGER = 2.0  # for the others' last requests, since the store may live in this process


def is_in_torchs_form(handler: object) -> bool:
    """Torch has every handler define these, where our base class has defaults."""
    names = ("get_backend", "num_nodes_waiting")
    defaults = (None, *(getattr(RendezvousHandler, name) for name in names))
    return all(getattr(type(handler), name, None) not in defaults for name in names)


class TorchHandler(RendezvousHandler):
    def __init__(self, handler: Any, params: RendezvousParameters) -> None:
        self._handler, self._params = handler, params
        note_request(self, params)
        self._name = f"The handler of the backend {params.backend!r}"
        self._membership: DynamicRendezvous | None = None
        self._store: Store | None = None
        self._joined: RendezvousInfo | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        self._leave()
        with as_our_errors(self._name):
            info = self._handler.next_rendezvous()
            is_tuple = isinstance(info, tuple)  # before torch 2.4
            store, rank, size = info if is_tuple else (info.store, info.rank, info.world_size)
        self._store = store if isinstance(store, Store) else TorchStore(store)
        params = self._params
        fixed = RendezvousParameters(
            params.backend, "", params.run_id, size, size, params.local_addr, rank=rank
        )
        fixed.config = params.config | {"join_timeout": join_timeout(params)}
        runs = self._joined.restart_count + 1 if self._joined else 0
        # Through a prefix, since the handler closes its store itself.
        self._membership = DynamicRendezvous(PrefixStore(self._store, "round"), fixed, runs)
        self._joined = self._membership.next_rendezvous()
        return self._joined

    def has_changed(self) -> bool:
        return self.num_nodes_waiting() > 0 or bool(
            self._membership and self._membership.has_changed()
        )

    def num_nodes_waiting(self) -> int:
        with as_our_errors(self._name):
            return int(self._handler.num_nodes_waiting())

    def is_closed(self) -> bool:
        with as_our_errors(self._name):
            return bool(self._handler.is_closed())

    def lost_ranks(self) -> list[int]:
        return self._membership.lost_ranks() if self._membership else []

    def set_closed(self) -> None:
        if self._membership:
            self._membership.set_closed()
        with as_our_errors(self._name):
            self._handler.set_closed()

    def shutdown(self) -> None:
        # In torch, shutting down closes the run for all, which a node told to stop must not.
        is_leaving_alone = isinstance(self._store, TorchStore) and self._store.is_told_to_stop
        with contextlib.suppress(RendezvousError):
            self._leave()
            if joined := self._joined:
                joined.store.add_item("leaving", b"%d" % joined.rank)
                for _ in looks(0 if is_leaving_alone else _LINGER):
                    if len(joined.store.items("leaving")) == joined.world_size:
                        break
        if not is_leaving_alone:
            with contextlib.suppress(RendezvousError), as_our_errors(self._name):
                self._handler.shutdown()

    def _leave(self) -> None:
        if self._membership:
            self._membership.shutdown()


class TorchStore(Store):
    """One of torch's stores, or any object with its calls."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self.is_told_to_stop = False

    def get(self, key: str) -> bytes | None:
        with as_our_errors("The handler's store"):
            return bytes(self._store.get(key)) if self._store.check([key]) else None

    def set(self, key: str, value: bytes) -> None:
        with as_our_errors("The handler's store"):
            self._store.set(key, value)

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        with as_our_errors("The handler's store"):
            self._store.compare_set(key, expected or b"", value)
        return self.get(key)

    def add_item(self, key: str, item: bytes) -> None:
        with as_our_errors("The handler's store"):
            self._store.set(f"{key}/{self._store.add(key, 1)}", item)

    def items(self, key: str) -> list[bytes]:
        with as_our_errors("The handler's store"):
            count = self._store.add(key, 0)
        return list(filter(None, (self.get(f"{key}/{at + 1}") for at in range(count))))

    def stop_retrying(self) -> None:
        self.is_told_to_stop = True


@contextlib.contextmanager
def as_our_errors(culprit: str) -> Iterator[None]:
    """Raise ours of the same name in place of torch's errors."""
    try:
        yield
    except RoleMakerError:
        raise
    except Exception as error:
        kind = getattr(errors, type(error).__name__, errors.RendezvousConnectionError)
        raise kind(f"{culprit} raised {type(error).__name__}: {error!s:.500}") from error
