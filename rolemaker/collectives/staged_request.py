"""A non-blocking collective on staged arrays. The copy back is made in the caller's thread."""

import contextlib
import sys
import threading
from typing import Any

from rolemaker.collectives.requests import Request, Waiter
from rolemaker.collectives.staging import Staged
from rolemaker.health import reports


class StagedRequest(Request[Any]):
    def __init__(self, request: Request[Any], staged: Staged, label: str) -> None:
        self._request, self._label = request, label
        self._staged: Staged | None = staged  # until the result is copied back
        self._result: Any = None
        self._owes_out = staged.fills_out
        self._lock = threading.RLock()

    def test(self) -> bool:
        """As with host arrays, ``out`` may be read once this has returned True."""
        is_done = self._request.test()
        if is_done and self._staged and self._staged.fills_out:
            with contextlib.suppress(Exception):  # wait() raises it
                self._copy_back(self._request.wait())
        return is_done

    def _finish(self, timeout: float | None, started: float) -> Any:
        self._owes_out = False  # the caller gets either the result or an error
        return self._copy_back(self._request._finish(timeout, started))

    def _copy_back(self, on_host: Any) -> Any:
        """Copy the result back only once, since the caller may change ``out`` afterwards."""
        with self._lock:
            if self._staged:
                self._result, self._staged = self._staged.finish(on_host), None
                self._owes_out = False
        return self._result

    def _watch(self, waiter: Waiter) -> None:
        self._request._watch(waiter)

    def _record_wait(self, began: float) -> None:
        self._request._record_wait(began)

    def __del__(self) -> None:
        if self._owes_out and not sys.is_finalizing():
            reports.warn(
                f"{self._label} may not have filled its out, since its request was dropped. For "
                "arrays of this kind it is wait() that copies the result there."
            )
