"""Adapters that give our built-in handlers and stores the interface of torch's."""

import dataclasses
import datetime
import os
from collections.abc import Callable, Sequence

from rolemaker._util.polling import polls
from rolemaker.errors import RendezvousError
from rolemaker.net import network
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo
from rolemaker.rendezvous.parameters import RendezvousParameters, network_endpoint
from rolemaker.rendezvous.static import StaticRendezvous
from rolemaker.rendezvous.store_info import RendezvousStoreInfo
from rolemaker.store.base import Store
from rolemaker.store.errors import RendezvousTimeoutError

_STAMP = 16  # the length of a value's random stamp, in bytes


class _StoreTimeout(RendezvousTimeoutError, RuntimeError):
    """Torch raises a ``RuntimeError`` for this."""


class AsTorchsHandler(RendezvousHandler):
    def __init__(self, handler: RendezvousHandler, params: RendezvousParameters) -> None:
        self._handler, self._params = handler, params

    def next_rendezvous(self) -> RendezvousInfo:
        info = self._handler.next_rendezvous()
        store, params = AsTorchsStore(info.store), self._params
        address = params.local_addr or network.own_address(
            not info.is_on_one_host, network_endpoint(params)
        )
        master = RendezvousStoreInfo.build(info.rank, store, address)
        return dataclasses.replace(info, store=store, bootstrap_store_info=master)  # type: ignore[arg-type]

    def get_backend(self) -> str:
        return self._params.backend

    def get_run_id(self) -> str:
        return self._params.run_id

    def has_changed(self) -> bool:
        return self._handler.has_changed()

    def lost_ranks(self) -> list[int]:
        return self._handler.lost_ranks()

    def num_nodes_waiting(self) -> int:
        return self._handler.num_nodes_waiting()

    def is_closed(self) -> bool:
        return self._handler.is_closed()

    def set_closed(self) -> None:
        if not isinstance(self._handler, StaticRendezvous):  # torch's static one never closes
            self._handler.set_closed()

    def shutdown(self) -> bool:
        try:
            if not self.is_closed():
                self.set_closed()
        except RendezvousError:
            return False
        finally:
            self._handler.shutdown()
        return True


class AsTorchsStore:
    """One of our stores, with the calls of ``torch.distributed.Store``.

    Each value is stored after a random stamp, so that of two equal updates only one wins. The
    stamp alone means that the key was deleted.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.timeout = datetime.timedelta(minutes=5)  # as in torch

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.timeout = timeout

    def set(self, key: str, value: bytes | str) -> None:
        self._store.set(key, _stamped(_as_bytes(value)))

    def get(self, key: str) -> bytes:
        return self._await(key, self.timeout)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        for key in keys:
            self._await(key, timeout or self.timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return all(_unstamped(self._store.get(key)) is not None for key in keys)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return list(map(self.get, keys))

    def multi_set(self, keys: Sequence[str], values: Sequence[bytes | str]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._update(key, lambda old: b"%d" % (int(old or 0) + amount)) or 0) + amount

    def append(self, key: str, value: bytes | str) -> None:
        self._update(key, lambda old: (old or b"") + _as_bytes(value))

    def delete_key(self, key: str) -> bool:
        return self._update(key, lambda _: None) is not None

    def compare_set(self, key: str, expected: bytes | str, desired: bytes | str) -> bytes:
        wanted, new = _as_bytes(expected), _as_bytes(desired)
        old = self._update(key, lambda old: new if (old or b"") == wanted else old)
        if (old or b"") == wanted:
            return new
        return wanted if old is None else old  # torch answers so for an absent key

    def _await(self, key: str, timeout: datetime.timedelta) -> bytes:
        for _ in polls(timeout.total_seconds()):
            if (value := _unstamped(self._store.get(key))) is not None:
                return value
        raise _StoreTimeout(
            f"No member set {key!r} within {timeout.total_seconds():g} s. Look at their logs."
        )

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Apply ``change`` atomically, and return the value before it."""
        stored = self._store.get(key)
        while True:
            old = _unstamped(stored)
            new = _stamped(change(old))
            if (stored := self._store.compare_set(key, stored, new)) == new:
                return old


def _as_bytes(value: bytes | str) -> bytes:
    return value.encode() if isinstance(value, str) else value


def _stamped(value: bytes | None) -> bytes:
    return os.urandom(_STAMP // 2).hex().encode() + (b"" if value is None else b"=" + value)


def _unstamped(stored: bytes | None) -> bytes | None:
    return stored[_STAMP + 1 :] if stored and len(stored) > _STAMP else None
