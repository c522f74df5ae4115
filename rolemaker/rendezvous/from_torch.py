"""Running a job over a handler in torch's form.

Such a handler gives ranks and a store, but no heartbeats, and its store may still hold the last
generation's keys. So our own dynamic membership runs inside each of its rounds.
"""

import contextlib
import functools
from typing import Any

from rolemaker._util.polling import polls
from rolemaker.errors import RendezvousError
from rolemaker.rendezvous.dynamic import DynamicRendezvous
from rolemaker.rendezvous.foreign_calls import ForeignCalls
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo, note_request
from rolemaker.rendezvous.parameters import RendezvousParameters, join_timeout, read_timeout
from rolemaker.store.base import PrefixStore, Store

_LINGER = 2.0  # for the others' last requests, since the store may live in this process


def is_in_torchs_form(handler: object) -> bool:
    """Torch has every handler define these, where our base class has defaults."""
    names = ("get_backend", "num_nodes_waiting")
    defaults = (None, *(getattr(RendezvousHandler, name) for name in names))
    return all(getattr(type(handler), name, None) not in defaults for name in names)


class TorchHandler(RendezvousHandler):
    def __init__(self, handler: Any, params: RendezvousParameters, calls: ForeignCalls) -> None:
        self._handler, self._params, self._calls = handler, params, calls
        self._ask = functools.partial(calls.call, limit=read_timeout(params))
        note_request(self, params.backend, params.run_id)
        self._membership: DynamicRendezvous | None = None
        self._joined: RendezvousInfo | None = None
        self._is_shut_down = False

    def next_rendezvous(self) -> RendezvousInfo:
        self._leave()
        info, params = self._calls.call(self._handler.next_rendezvous), self._params
        is_tuple = isinstance(info, tuple)  # before torch 2.4
        store, rank, size = info if is_tuple else (info.store, info.rank, info.world_size)
        if not isinstance(store, Store):
            store = _TorchStore(store, self._calls, read_timeout(params))
        fixed = RendezvousParameters(
            params.backend, "", params.run_id, size, size, params.local_addr, rank=rank
        )
        fixed.config = params.config | {"join_timeout": join_timeout(params), "any_rank": False}
        runs = self._joined.restart_count + 1 if self._joined else 0
        # Through a prefix, since the handler closes its store itself.
        self._membership = DynamicRendezvous(PrefixStore(store, "round"), fixed, runs)
        self._joined = self._membership.next_rendezvous()
        return self._joined

    def has_changed(self) -> bool:
        if self.num_nodes_waiting() > 0:
            return True
        return self._membership is not None and self._membership.has_changed()

    def num_nodes_waiting(self) -> int:
        return int(self._ask(self._handler.num_nodes_waiting))

    def is_closed(self) -> bool:
        return self._is_shut_down or bool(self._ask(self._handler.is_closed))

    def lost_ranks(self) -> list[int]:
        return self._membership.lost_ranks() if self._membership else []

    def set_closed(self) -> None:
        if self._membership:
            self._membership.set_closed()
        self._ask(self._handler.set_closed)

    def shutdown(self) -> bool:
        if self._is_shut_down:
            return True
        self._is_shut_down = True
        self._leave()
        # In torch, shutting down closes the run for all, which a node told to stop must not do.
        if not self._calls.is_told_to_stop:
            with contextlib.suppress(RendezvousError):
                self._linger()
            with contextlib.suppress(RendezvousError):
                self._ask(self._handler.shutdown)
        self._calls.close()
        return True

    def _linger(self) -> None:
        if joined := self._joined:
            joined.store.add_item("leaving", b"%d" % joined.rank)
            for _ in polls(_LINGER):
                if len(joined.store.items("leaving")) == joined.world_size:
                    return

    def _leave(self) -> None:
        if self._membership:
            self._membership.shutdown()


class _TorchStore(Store):
    """One of torch's stores, or any object with its calls."""

    def __init__(self, store: Any, calls: ForeignCalls, limit: float) -> None:
        self._store, self._calls, self._limit = store, calls, limit

    def _call(self, name: str, *arguments: object) -> Any:
        return self._calls.call(lambda: getattr(self._store, name)(*arguments), limit=self._limit)

    def get(self, key: str) -> bytes | None:
        return bytes(self._call("get", key)) if self._call("check", [key]) else None

    def set(self, key: str, value: bytes) -> None:
        self._call("set", key, value)

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        self._call("compare_set", key, expected or b"", value)
        return self.get(key)

    def add_item(self, key: str, item: bytes) -> None:
        self.set(f"{key}/{self._call('add', key, 1)}", item)

    def items(self, key: str) -> list[bytes]:
        places = range(1, self._call("add", key, 0) + 1)
        return list(filter(None, (self.get(f"{key}/{at}") for at in places)))

    def stop_retrying(self) -> None:
        self._calls.is_told_to_stop = True
