"""Calling another package's handler, which may block in C++ where no signal or deadline reaches."""

import math
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.store import errors

_SLICE = 0.25
_PATIENCE_WHEN_STOPPING = 1.0

_Call = tuple["futures.Future[Any]", Callable[..., Any], tuple[Any, ...]]


class ForeignCalls:
    """Makes every call in one thread of its own, and raises our errors in place of torch's."""

    def __init__(self, backend: str) -> None:
        self.is_told_to_stop = False
        self._name = f"The backend {backend!r}"
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._abandoned: futures.Future[Any] | None = None
        threading.Thread(target=self._serve, name="rolemaker-handler", daemon=True).start()

    def call(self, function: Callable[..., Any], *arguments: Any, limit: float = math.inf) -> Any:
        future: futures.Future[Any] = futures.Future()
        # The one thread may still be inside a call that was given up.
        is_stuck = self._abandoned is not None and not self._abandoned.done()
        waited = 0.0  # in slices, so time in which this process was stopped does not count
        try:
            if not is_stuck:
                self._calls.put((future, function, arguments))
            while is_stuck or not futures.wait([future], _SLICE).done:
                waited += _SLICE
                patience = _PATIENCE_WHEN_STOPPING if self.is_told_to_stop else limit
                if is_stuck or waited >= patience:
                    raise errors.RendezvousConnectionError(
                        f"{self._name} has stopped answering. Look at the host of its store."
                    )
        finally:
            if not (is_stuck or future.done()):
                self._abandoned = future
        try:
            return future.result()
        except RoleMakerError:
            raise
        except Exception as error:
            usual = (
                ConfigError if isinstance(error, ValueError) else errors.RendezvousConnectionError
            )
            cause = f" ({error.__cause__!s:.300})" if error.__cause__ else ""
            text = f"{self._name} raised {type(error).__name__}: {error!s:.500}{cause}"
            # Our rendezvous errors have the same names as torch's.
            raise getattr(errors, type(error).__name__, usual)(text) from error

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, function, arguments = call
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)
