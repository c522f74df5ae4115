"""Issuing a client's requests, and following its step."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rolemaker._util import interrupts
from rolemaker.collectives.point_to_point import Work
from rolemaker.errors import ConfigError, RoleMakerError
from rolemaker.ps.connection import Remote
from rolemaker.ps.engine import Op, furthest
from rolemaker.ps.local import Local
from rolemaker.ps.request import Request
from rolemaker.ps.session import Session

_MOST_BLIND_PULLS = 20  # more than a step that accumulates gradients is likely to make


class Dispatcher:
    def __init__(self, connection: Remote | Local, is_readonly: bool, session: Session) -> None:
        self.begin, self.record = session.peers.begin, session.peers.record
        self.kinds = session.client_kinds
        self.connection, self.is_readonly = connection, is_readonly
        self.servers = range(connection.count)
        self.is_closed = self.is_synchronous = self.has_quorum = False
        # Every server must get this client's requests in one order, whichever threads make them.
        self.issuing = interrupts.Section()
        self._has_held_push = False
        self._blind_pulls = 0  # in a row, after a push that only a step would apply
        self._present = 0  # with a quorum: the latest step that every server is known to have begun
        self._may_jump_after: Request | None = None  # the latest request, if a jump may follow it

    def check_usable(
        self, call: str, timeout: float | None = None, is_change: bool = False
    ) -> None:
        if self.is_closed:
            raise RoleMakerError(f"ps.{call} is refused: the client is closed. Connect again.")
        if is_change and self.is_readonly:
            raise ConfigError(f"A read-only client called {call}. Connect with readonly=False.")
        if timeout is not None:
            self.connection.time_limit(timeout)
        self.connection.check_usable(call)

    def work(self, call: str, timeout: float | None) -> Work:
        self.check_usable(call)
        return self.connection.new_work(call, timeout)

    @contextlib.contextmanager
    def recorded(self, call: str, request: Request | None = None) -> Iterator[None]:
        """For the calls that are not made at every step."""
        began = self.begin()
        try:
            yield
        finally:
            self.record(self.kinds[call], began, request.nbytes if request else 0)

    # Requests with arrays

    def run(self, request: Request, needs_reply: bool) -> None:
        """Send it, and return once the caller's arrays may be reused."""
        connection = self.connection
        needs_reply = needs_reply or (self.has_quorum and request.ends_step)
        # A timed push does not wait for a server to be ready for it, so it needs a copy.
        request.is_borrowed = needs_reply or request.is_untimed
        try:
            self.start(request)
            if needs_reply:
                connection.wait(request)
            if request.sends and request.is_borrowed:
                connection.wait_until_sent(request)
        except BaseException:
            connection.abandon(request)
            raise
        if not needs_reply:
            connection.leave_to_monitor()
        elif self.is_readonly or self.has_quorum:
            self.note_replies(request)

    def start(self, request: Request) -> None:
        connection = self.connection
        connection.await_window(request)
        connection.pool.trim()
        with self.issuing.lock, self.issuing.entry("ps." + request.call):
            if self.is_closed:  # by another thread, since the call began
                self.check_usable(request.call)
            if self.is_readonly and connection.count > 1:
                # It counts in no step, so each server might otherwise show it a different one.
                request.work = request.work or self.work(request.call, request.timeout)
                self.while_frozen(request.work, lambda: connection.start(request))
            elif self.has_quorum and not self.is_readonly:
                self._start_with_jump(request)
            else:
                connection.start(request)

    def _start_with_jump(self, request: Request) -> None:
        """A late worker may jump ahead only until it has read or pushed anything in its step.

        So a gradient that counts was always made from the values of its own step.
        """
        connection, before = self.connection, self._may_jump_after
        is_step_untouched = before is not None and not (before.pulls or request.pushes)
        self._may_jump_after = request if request.ends_step or is_step_untouched else None
        connection.start(request)
        if request.ends_step:  # one that never waits for its last request must catch up too
            connection.steps = max(connection.steps, self._present)

    def note_replies(self, request: Request) -> None:
        """Once all have come, they may show a later step."""
        if self.is_readonly:
            self.connection.steps = request.step()
        elif self.has_quorum:
            with self.issuing.lock:
                self._present = max(self._present, request.step())
                if request is self._may_jump_after:
                    self.connection.steps = max(self.connection.steps, self._present)

    def check_steps(self, has_pushed: bool, ends_step: bool, has_pulled: bool) -> None:
        """Warn a worker that forgets to step. The client's own methods call this."""
        if ends_step or not self.is_synchronous:
            self._has_held_push, self._blind_pulls = False, 0
            return
        self._has_held_push |= has_pushed
        if has_pulled and self._has_held_push:
            self._has_held_push, self._blind_pulls = False, self._blind_pulls + 1
            if self._blind_pulls == _MOST_BLIND_PULLS:
                warnings.warn(
                    "With staleness=0, pulls show no push until step() is called. Call it after "
                    "each iteration, or serve with staleness=None.",
                    stacklevel=4,
                )

    # Requests without

    def ask(self, call: str, timeout: float | None, *ops: Op, to: int | None = None) -> Request:
        """All servers, or the one that it goes ``to``."""
        servers = None if to is None else [to]
        with self.issuing.lock, self.issuing.entry(f"ps.{call}"), self.recorded(call):
            return self.ask_in_turn(self.work(call, timeout), *ops, servers=servers)

    def ask_in_turn(self, work: Work, *ops: Op, servers: Sequence[int] | None = None) -> Request:
        """For a caller that holds ``issuing``."""
        request = Request("", None, self.servers if servers is None else servers, list(ops))
        request.work = work
        self.connection.await_window(request)
        self.connection.start(request)
        self.connection.wait(request)
        return request

    def tell_all(self, call: str, op: Op) -> None:
        """Waits for nothing."""
        with contextlib.suppress(RoleMakerError):
            self.check_usable(call)
            self.connection.start(Request(call, 0, self.servers, [op]))
            self.connection.leave_to_monitor()

    def while_frozen(self, work: Work, act: Callable[[], None]) -> None:
        """Hold all servers still, each with the effect of the same pushes."""
        first, others = self.servers[:1], self.servers[1:]
        thaw = functools.partial(self.tell_all, work.call.removeprefix("ps."), ("thaw", None))

        def ask(servers: Sequence[int], *ops: Op) -> list[Any]:
            return self.ask_in_turn(work, *ops, servers=servers).answers() if servers else []

        try:
            # The first server is taken first, as a lock against other clients that do this.
            marks = ask(first, ("freeze", None)) + ask(others, ("freeze", None))
            cut = None
            while any(mark != cut for mark in marks):  # again, if a client fails meanwhile
                catch_up = ("catch_up", cut := furthest(marks))
                if self.has_quorum:  # the first server may close steps as it catches up
                    answers = ask(first, catch_up, ("caught_up", None))
                    answers += ask(others, catch_up, ("caught_up", answers[0][0]))
                else:
                    answers = ask(self.servers, catch_up, ("caught_up", None))
                marks = [mark for _, mark in answers]
            act()
            thaw()
        except BaseException:
            interrupts.shielded(thaw)
            raise

    def close(self, timeout: float | None) -> None:
        with self.issuing.lock, self.issuing.entry("ps.close"):
            if not self.is_closed:
                try:
                    with self.recorded("close"):
                        self.ask_in_turn(self.work("close", timeout), ("close", None))
                finally:
                    self._end()
                self.connection.unsubscribe()

    def close_at_once(self, failure: str | None) -> None:
        """With an exception on its way out. The servers may be the trouble, so wait for none."""
        if not self.is_closed:
            self.tell_all("close", ("close", failure))
            self._end()

    def _end(self) -> None:
        self.is_closed = True
        self.connection.disconnect()
