"""Non-blocking collectives: a thread for each group makes the ordinary calls, in order.

That thread is nobody's wait until a user's thread waits for one of its requests. From then on its
call has that thread's deadline, and shows in reports and deadlock checks as that thread's own.
"""

import contextvars
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rolemaker.collectives.requests import Request, T
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.health import frames, reports
from rolemaker.health.work import Waiter, Work
from rolemaker.profiling.record import Category, Kind
from rolemaker.settings import seconds

if TYPE_CHECKING:
    from rolemaker.collectives.communicator import Communicator

_LINGER = 1.0  # seconds for which an idle thread stays, since starting one costs 0.1 ms
_TIME_TO_STOP = 10.0  # a call sees a closed group at once, unless it is in the user's own op


class _Call:
    def __init__(self, label: str, make: Callable[[], Any], timeout: float | None) -> None:
        self.label, self.timeout, self.started = label, timeout, time.monotonic()
        self.make, self.variables = make, contextvars.copy_context()  # which holds np.errstate
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_done = self.is_dropped = self.is_error_known = False
        self.running = threading.Lock()  # an Event is not interrupt-safe
        self.running.acquire()

    def drop(self) -> None:
        self.is_dropped = True
        self.warn_if_lost()

    def warn_if_lost(self) -> None:
        if self.is_dropped and self.error and not self.is_error_known:
            self.is_error_known = True
            reports.warn(f"{self.label} failed, and nobody waited for its request: {self.error}")


class _Collective(Request[T]):
    def __init__(self, runner: "Runner", call: _Call) -> None:
        self._runner, self._call = runner, call
        weakref.finalize(self, call.drop)  # also at exit, if the request is still held

    def test(self) -> bool:
        return self._call.is_done

    def _finish(self, timeout: float | None, started: float) -> T:
        call = self._call
        self._runner.await_call(call, timeout, started)
        if call.error:
            call.is_error_known = True
            raise call.error
        result: T = call.result
        return result

    def _watch(self, waiter: Waiter) -> None:
        self._runner.attend(self._call, waiter)

    def _record_wait(self, began: float) -> None:
        self._runner.record_wait(began)


class Runner:
    """One group's queue of collectives, and the thread that works through it."""

    def __init__(self, comm: "Communicator") -> None:
        self._comm, self._context, self._group = comm, comm.context, comm.group
        self._calls = comm.group.queued = deque[_Call]()  # the first is under way
        self._waiters: dict[Waiter, weakref.ref[_Call]] = {}  # weak, so that results are freed
        self._lock = threading.RLock()  # for the coming and going of the thread
        self._alarm = threading.Lock()
        self._thread: threading.Thread | None = None
        self._kinds = comm.context.recorder.indexes(
            lambda call: Kind(Category.MESSAGE, comm.group.name, call, comm.group.members)
        )

    def start(self, name: str, make: Callable[[], T], timeout: float | None) -> Request[T]:
        """Queue a call. Only a ``timeout`` that is given runs while nobody waits."""
        comm, call = self._comm, _Call(f"{self._group.name}.i{name}", make, _if_valid(timeout))
        if comm.size == 1 or self._context.refusal or not self._context.allows_threads:
            self._make(call, Exception)
            call.is_done = True
            return _Collective(self, call)
        with self._lock:
            self._context.runners.add(self)
            comm.call = self._call_in_turn
            self._calls.append(call)
            self._wake()
        return _Collective(self, call)

    def _wake(self) -> None:
        with self._lock:
            if self._thread is None or self._thread.ident is None:  # or an interrupt came between
                name = frames.OWN_THREAD_PREFIX + self._group.name
                self._thread = threading.Thread(target=self._run, name=name, daemon=True)
                self._thread.start()
            elif self._alarm.locked():
                self._alarm.release()

    # In the user's threads

    def _call_in_turn(self, name: str, timeout: float | None, *arguments: Any) -> Any:
        """A blocking call comes after the requests that were made before it."""
        comm, started = self._comm, time.monotonic()
        if self.drain(timeout):
            return comm.call_as(None, started, name, timeout, *arguments)
        return comm.call(name, timeout, *arguments)

    def drain(self, timeout: float | None = None) -> bool:
        """Wait until no call is queued. False if none was."""
        last = list(self._calls)[-1:]
        for call in last:
            self.await_call(call, _if_valid(timeout), 0.0)
        with self._lock:
            if not self._calls:
                self._comm.call = self._comm.call_now
                self._context.runners.discard(self)
        return bool(last)

    def await_call(self, call: _Call, timeout: float | None, started: float) -> None:
        limit = None if timeout is None else seconds(timeout)
        if not call.is_done:
            if self.is_current():
                raise RoleMakerError(
                    f"An op= function made a collective call on {self._group.name}. Let it only "
                    "combine its two values."
                )
            if self._context.refusal:  # as in a forked child, which has no such thread
                self._comm.check_usable("wait")
            began = self._context.recorder.begin()
            try:
                with Waiter(limit, started) as waiter:
                    self.attend(call, waiter)
                    with call.running:
                        pass
            finally:
                self.record_wait(began)

    def record_wait(self, began: float) -> None:
        self._context.note_wait(began)
        self._context.recorder.add(self._kinds["wait"], began, 0)

    def attend(self, call: _Call, waiter: Waiter) -> None:
        with self._lock:
            if not call.is_done:
                # Of one waiter's calls here, the first ends first.
                self._waiters = {waiter: weakref.ref(call)} | self._active_waiters()
                self._wake()

    def _active_waiters(self) -> dict[Waiter, weakref.ref[_Call]]:
        return {
            waiter: awaited
            for waiter, awaited in self._waiters.items()
            if waiter.is_waiting and (call := awaited()) and not call.is_done
        }

    def stop(self) -> None:
        """Give up what is pending, so that no array is used once the group is closed."""
        self._group.is_closed = True
        for call in list(self._calls)[-1:]:
            if self._thread and self._thread.is_alive() and not self.is_current():
                self._wake()
                if call.running.acquire(timeout=_TIME_TO_STOP):
                    call.running.release()
        self._context.runners.discard(self)

    # In the runner's thread

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def _run(self) -> None:
        calls = self._calls
        while self.is_current():
            if calls:
                self._make(calls[0], BaseException)
                calls[0].is_done = True
                calls.popleft().running.release()
            elif not self._alarm.acquire(timeout=_LINGER):
                with self._lock:
                    if not calls:
                        self._thread = None

    def _make(self, call: _Call, caught: type[BaseException]) -> None:
        call.is_error_known = self._group.revocation is not None  # an earlier call has shown it
        try:
            call.result = call.variables.run(call.make)
        except caught as error:
            call.error = error
            call.warn_if_lost()
        finally:
            del call.make  # which holds the caller's arrays

    def brief(self, work: Work) -> None:
        """Before each check of the call under way: who waits for it, and until when."""
        call, limit = self._calls[0], self._context.time_limit
        waiters = list(self._active_waiters())
        has_own = call.timeout is not None  # which replaces the job's, but not that of a wait
        limits = [
            (w.started, limit(w.timeout)) for w in waiters if w.timeout is not None or not has_own
        ]
        if has_own or not limits:
            limits.append((call.started, math.inf if call.timeout is None else call.timeout))
        work.started, work.timeout = min(limits, key=sum)
        work.waiters, work.line = waiters, waiters[0].line if waiters else ""


def _if_valid(timeout: float | None) -> float | None:
    """A bad timeout is left for the call itself to refuse, so that every member hears of it."""
    try:
        return None if timeout is None else seconds(timeout)
    except ConfigError:
        return None
