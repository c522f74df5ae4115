"""The store of the "rolemaker" backend. ``new_group(backend="gloo")`` connects through it."""

import contextlib
import datetime
from typing import NoReturn

import torch.distributed as dist

from rolemaker.collectives.group import Group
from rolemaker.errors import ConfigError, PeerError

_TAG = "store"  # torch's own tags are numbers


class MessageStore(dist.Store):
    """Sends each value to every member as a message, so it needs no port. A key is set once."""

    def __init__(self, group: Group, timeout: float | None) -> None:
        super().__init__()
        self._group, self._timeout = group, timeout
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: bytes | str) -> None:
        data = value.encode() if isinstance(value, str) else value
        if self._values.setdefault(key, data) != data:  # a reader could not tell which is the last
            self._refuse(f"change the value of {key!r}")
        for member in range(self._group.size):
            if member != self._group.rank:
                with contextlib.suppress(PeerError):  # one that has left needs no value
                    self._group.send((key, data), member, _TAG, self._timeout)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        is_chosen = timeout and timeout != dist.constants.default_pg_timeout
        limit = timeout.total_seconds() if timeout and is_chosen else self._timeout
        while not all(key in self._values for key in keys):
            (key, data), _ = self._group.recv_any(_TAG, limit)
            self._values.setdefault(key, data)

    def add(self, *_: object) -> NoReturn:
        self._refuse("add")

    def check(self, *_: object) -> NoReturn:
        self._refuse("check")

    def compare_set(self, *_: object) -> NoReturn:
        self._refuse("compare_set")

    def delete_key(self, *_: object) -> NoReturn:
        self._refuse("delete_key")

    def _refuse(self, what: str) -> NoReturn:
        raise ConfigError(
            f"The store of the backend 'rolemaker' cannot {what}. For a full store, pass "
            "backend='gloo' or 'nccl' to init_process_group, and 'rolemaker' to new_group."
        )
