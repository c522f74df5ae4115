"""Torch's ``RendezvousStoreInfo``, which handlers in its form build."""

import socket
from dataclasses import dataclass
from typing import Any, ClassVar

from rolemaker.net import network
from rolemaker.settings import RENDEZVOUS_TIMEOUT
from rolemaker.store.base import Store
from rolemaker.store.errors import RendezvousTimeoutError


@dataclass
class RendezvousStoreInfo:
    """Where the members' processes may start a store of torch's."""

    MASTER_ADDR_KEY: ClassVar[str] = "MASTER_ADDR"
    MASTER_PORT_KEY: ClassVar[str] = "MASTER_PORT"

    master_addr: str
    master_port: int

    @staticmethod
    def build(
        rank: int, store: Any, local_addr: str | None = None, server_port: int | None = None
    ) -> "RendezvousStoreInfo":
        """Rank 0 chooses, by default its host's name and a free port. The others wait for that."""
        keys = (RendezvousStoreInfo.MASTER_ADDR_KEY, RendezvousStoreInfo.MASTER_PORT_KEY)
        if rank == 0:
            host = local_addr or socket.getfqdn()
            port = server_port or network.free_port(host)
            for key, value in zip(keys, (host, port), strict=True):
                store.set(key, str(value).encode())
        if isinstance(store, Store):
            values = [store.wait(key, RENDEZVOUS_TIMEOUT) for key in keys]
        else:
            values = list(map(store.get, keys))
        if values[0] is None or values[1] is None:
            raise RendezvousTimeoutError("Rank 0 gave no address. Call build() on every member.")
        return RendezvousStoreInfo(values[0].decode(), int(values[1]))
