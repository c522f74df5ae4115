"""What a non-blocking call returns, and waiting for several."""

import abc
import time
from collections.abc import Iterable
from typing import Generic, TypeVar

from rolemaker.errors import ConfigError, PeerError
from rolemaker.health.work import Waiter as Waiter
from rolemaker.settings import seconds
from rolemaker.transport import backoff

T = TypeVar("T", covariant=True)


class Request(abc.ABC, Generic[T]):
    """A call in progress, as those that start with ``i`` return it."""

    @abc.abstractmethod
    def test(self) -> bool:
        """Whether ``wait`` would end at once. Never waits."""

    def wait(self, timeout: float | None = None) -> T:
        """What the blocking call would have returned or raised. It may be called again."""
        return self._finish(timeout, 0.0)

    @abc.abstractmethod
    def _finish(self, timeout: float | None, started: float) -> T:
        """``wait``, with the timeout counted from ``started``, or from now if that is 0."""

    @abc.abstractmethod
    def _watch(self, waiter: Waiter) -> None:
        """One of a wait's checks, for a thread that waits for other requests too."""

    def _record_wait(self, began: float) -> None:
        """A ``wait_any`` that began then has ended with this request."""


def wait_all(requests: Iterable[Request[T]], timeout: float | None = None) -> list[T]:
    """The results, in order. ``timeout`` is for all together.

    The first error is raised. The requests after it go on, and may still be waited for.
    """
    started = time.monotonic()
    return [request._finish(timeout, started) for request in _listed("wait_all", requests)]


def wait_any(requests: Iterable[Request[T]], timeout: float | None = None) -> tuple[int, T]:
    """``(index, result)`` of the first that is done. Take that one out before calling again."""
    listed = _listed("wait_any", requests)
    if not listed:
        raise ConfigError("wait_any was given no request, so it would never end. Pass one or more.")
    over: list[int] = []

    def is_any_over() -> bool:
        over[:] = over or next(([at] for at, each in enumerate(listed) if _is_over(each)), [])
        return bool(over)

    def check() -> None:
        for request in listed:
            request._watch(waiter)

    with Waiter(None if timeout is None else seconds(timeout)) as waiter:
        if not is_any_over():
            backoff.wait_until(is_any_over, check)
            listed[over[0]]._record_wait(waiter.started)
    return over[0], listed[over[0]]._finish(timeout, waiter.started)


def _is_over(request: Request[object]) -> bool:
    try:
        return request.test()
    except PeerError:  # as a send's test raises
        return True


def _listed(call: str, requests: Iterable[Request[T]]) -> list[Request[T]]:
    listed = list(requests) if isinstance(requests, Iterable) else [None]
    checked = [each for each in listed if isinstance(each, Request)]
    if len(checked) < len(listed):
        raise ConfigError(
            f"{call} was given {requests!r:.80}. Pass a list of what calls such as irecv return."
        )
    return checked
