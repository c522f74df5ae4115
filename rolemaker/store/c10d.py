"""A client for torch's TCPStore and for our own embedded server, with no import of torch."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rolemaker.errors import RendezvousError
from rolemaker.net import auth, network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.store import c10d_wire as wire
from rolemaker.store.base import Store
from rolemaker.store.errors import RendezvousConnectionError

if TYPE_CHECKING:
    from rolemaker.store.c10d_server import StoreServer

_LINGER = 2.0  # seconds for clients to finish reading from a server that is closing


class NotAStore(RendezvousConnectionError):
    """Something listens at the endpoint, but does not answer as this job's store."""


class C10dStore(Store):
    """One connection. If this process hosts ``server``, closing stops that too."""

    def __init__(
        self,
        endpoint: Endpoint,
        secret: str | None = None,
        read_timeout: float = 60.0,
        greeting_timeout: float = 10.0,
        server: "StoreServer | None" = None,
    ) -> None:
        """Raises OSError if nothing listens there yet."""
        self.endpoint = endpoint
        self._server = server
        self._read_timeout = read_timeout
        self._lock = threading.Lock()
        self._socket = network.connect(endpoint, greeting_timeout)
        try:
            if secret:
                auth.prove(self._socket, secret)
            # Check that this is a store. torch has PING only from 2.5, but every version answers a
            # compare-and-set on an absent key by echoing the expected value.
            nonce = wire.frame(os.urandom(4).hex().encode())
            self._socket.sendall(wire.VALIDATE + wire.MAGIC + wire.COMPARE_SET + nonce * 3)
            if self._receive(len(nonce)) != nonce:
                raise ConnectionError("a wrong answer")
        except OSError as error:
            self._socket.close()
            raise NotAStore(
                f"What listens on {endpoint} does not answer as this job's store ({error}). "
                "Give every process the same ROLEMAKER_SECRET, or choose a free port."
            ) from None
        self._socket.settimeout(read_timeout)

    def get(self, key: str) -> bytes | None:
        with self._exchange(wire.CHECK + wire.LENGTH.pack(1), key):
            return self._fetch(key) if self._receive(1) == wire.READY else None

    def set(self, key: str, value: bytes) -> None:
        with self._exchange(wire.SET, key, value):
            pass

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        with self._exchange(wire.COMPARE_SET, key, expected or b"", value):
            answer = self._receive_frame()
        return self.get(key) if answer == expected else answer  # an absent key echoes ``expected``

    def add_item(self, key: str, item: bytes) -> None:
        with self._exchange(wire.APPEND, key, item + b"\n"):
            pass

    def items(self, key: str) -> list[bytes]:
        return (self.get(key) or b"").split(b"\n")[:-1]

    def wait(self, key: str, timeout: float) -> bytes | None:
        deadline = time.monotonic() + timeout
        while True:  # in slices, so that other threads get their turn
            value = self._wait_briefly(key, min(0.5, max(0.001, deadline - time.monotonic())))
            if value is not None or time.monotonic() >= deadline:
                return value
            time.sleep(0.001)

    def _wait_briefly(self, key: str, seconds: float) -> bytes | None:
        with self._exchange(wire.WAIT + wire.LENGTH.pack(1), key):
            self._socket.settimeout(seconds)
            try:
                self._receive(1)
            except TimeoutError:
                self._socket.settimeout(self._read_timeout)
                self._socket.sendall(wire.CANCEL_WAIT)
                if self._receive(1) == wire.WAIT_CANCELED:
                    return None
                self._receive(1)  # the key came just before the cancellation
            self._socket.settimeout(self._read_timeout)
            return self._fetch(key)

    def close(self) -> None:
        # Writes get no answer, so make sure that the last has been applied.
        with contextlib.suppress(RendezvousError, OSError):
            self._socket.settimeout(_LINGER)
            self.get("")
        self._socket.close()
        if self._server:
            self._server.stop(_LINGER)

    @contextlib.contextmanager
    def _exchange(self, query: bytes, key: str, *values: bytes) -> Iterator[None]:
        name = _name(key)
        if len(name) > wire.MOST_KEY_BYTES or any(len(v) > wire.MOST_VALUE_BYTES for v in values):
            raise RendezvousError(
                f"The store takes keys of {wire.MOST_KEY_BYTES} bytes and values of "
                f"{wire.MOST_VALUE_BYTES >> 20} MiB at most. Shorten {key!r:.80} or its value."
            )
        with self._lock:
            try:
                self._socket.sendall(query + b"".join(map(wire.frame, (name, *values))))
                yield
            except BaseException as error:
                self._socket.close()  # half an exchange would garble every later one
                if not isinstance(error, OSError):
                    raise
                raise RendezvousConnectionError(
                    f"The store at {self.endpoint} was lost ({error}). "
                    "Look at the log of the process that hosts it."
                ) from None

    def _fetch(self, key: str) -> bytes:
        self._socket.sendall(wire.GET + wire.frame(_name(key)))
        return self._receive_frame()

    def _receive(self, count: int) -> bytes:
        return network.receive_exactly(self._socket, count)

    def _receive_frame(self) -> bytes:
        (length,) = wire.LENGTH.unpack(self._receive(wire.LENGTH.size))
        if length > wire.MOST_VALUE_BYTES:
            raise ConnectionError(f"it announced a value of {length} bytes")
        return self._receive(length)


def _name(key: str) -> bytes:
    return b"/" + key.encode()  # torch's client adds the slash too


def host(endpoint: Endpoint, secret: str | None, or_own_address: bool) -> C10dStore:
    """Start the embedded server, and connect to it. Raises OSError if it cannot listen."""
    listeners = network.listen(endpoint, or_own_address)
    from rolemaker.store.c10d_server import StoreServer  # only the host pays for asyncio

    server = StoreServer(listeners, secret)
    server.start()
    address, port = listeners[0].getsockname()[:2]
    local = {"0.0.0.0": network.LOOPBACK, "::": "::1"}.get(address, address)
    return C10dStore(Endpoint(local, port), secret, server=server)
