"""The interface of a store."""

from abc import ABC, abstractmethod

from rolemaker._util.polling import polls


class Store(ABC):
    """Keys are strings, and values non-empty bytes. Threads may share a store.

    A store that cannot be reached raises ``RendezvousError``.
    """

    is_fresh = False
    """True if it cannot hold keys of an earlier job."""

    can_compare_set = True
    """False if it can serve static membership only."""

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """The value, or None. Does not wait."""

    @abstractmethod
    def set(self, key: str, value: bytes) -> None:
        """Replace the value. No reader sees a part of it."""

    @abstractmethod
    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        """Set the value only if it is ``expected`` (None: absent). Returns the value afterwards."""

    @abstractmethod
    def add_item(self, key: str, item: bytes) -> None:
        """Add to the unordered collection at ``key``. An item holds no line end."""

    @abstractmethod
    def items(self, key: str) -> list[bytes]:
        """The collection at ``key``."""

    def wait(self, key: str, timeout: float) -> bytes | None:
        """The value as soon as there is one, or None after ``timeout`` seconds."""
        for _ in polls(timeout):
            if value := self.get(key):
                return value
        return None

    def discard(self, prefix: str) -> None:  # noqa: B027 (optional)
        """Remove the keys under ``prefix/``, if they would otherwise stay for good."""

    def stop_retrying(self) -> None:  # noqa: B027 (optional)
        """Fail at once from now on, in place of waiting out an outage. Safe in a signal handler."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Let go of connections, and of the server if this process hosts it."""


class PrefixStore(Store):
    """The part of a store under ``prefix/``."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix + "/"
        self.is_fresh, self.can_compare_set = store.is_fresh, store.can_compare_set

    def get(self, key: str) -> bytes | None:
        return self._store.get(self._prefix + key)

    def set(self, key: str, value: bytes) -> None:
        self._store.set(self._prefix + key, value)

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        return self._store.compare_set(self._prefix + key, expected, value)

    def add_item(self, key: str, item: bytes) -> None:
        self._store.add_item(self._prefix + key, item)

    def items(self, key: str) -> list[bytes]:
        return self._store.items(self._prefix + key)

    def wait(self, key: str, timeout: float) -> bytes | None:
        return self._store.wait(self._prefix + key, timeout)

    def discard(self, prefix: str) -> None:
        self._store.discard(self._prefix + prefix)

    def stop_retrying(self) -> None:
        self._store.stop_retrying()
