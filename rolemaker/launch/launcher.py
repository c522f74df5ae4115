"""One node's part in a job, from the first generation to the last."""

import contextlib
import errno
import math
import os
import signal
import socket
import tempfile
import threading
import time

from rolemaker._util import descendants
from rolemaker._util.wording import without_secrets
from rolemaker.cluster import detection
from rolemaker.errors import LaunchError, RendezvousError
from rolemaker.launch import open_mpi
from rolemaker.launch.children import MPIRUN, Child, Children, signal_name
from rolemaker.launch.config import (
    LaunchConfig,
    local_size,
    rendezvous_of,
)
from rolemaker.launch.console import Console
from rolemaker.launch.generation import Generation, Superseded, Verdict
from rolemaker.launch.guard import Guard
from rolemaker.launch.placement import inherited
from rolemaker.launch.routes import Router
from rolemaker.mpi import lineage
from rolemaker.rendezvous import RendezvousHandler
from rolemaker.rendezvous.parameters import join_timeout
from rolemaker.rendezvous.registry import handler_for_job

_QUIET_WAIT = 10.0


class Launcher:
    """``CollectiveLauncher`` describes the calls."""

    def __init__(self, config: LaunchConfig) -> None:
        self.config = config
        self.report = ""
        self._is_meeting = False  # blocked until other nodes come, with no child running
        self._console = Console(self._on_broken_console)
        self._router = Router(config, self._console)
        self._mark = descendants.new_mark()
        self._status: int | None = None
        self._first_signal: int = signal.SIGTERM  # of those that stop the children
        self._cleanup = contextlib.ExitStack()
        self._handler: RendezvousHandler | None = None
        self._generation: Generation | None = None
        self._children: Children | None = None
        self._interruption: Verdict | None = None
        self._is_urgent = False
        self._restarts_used = 0

    def launch(self) -> None:
        if self._children:
            raise LaunchError("This launcher has been used. Make a new one.")
        config, cleanup, mark = self.config, self._cleanup, self._mark
        self._warn_if_alone()
        try:
            mpirun = open_mpi.command(config)
            self._folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rolemaker-"))
            self._env = descendants.with_mark(inherited(config, os.environ), mark)
            cleanup.callback(Guard(mark, config.grace, self._folder).dismiss)
            if mpirun:
                self._children = self._new_children()
                variables = open_mpi.variables(config) | open_mpi.torchruns_variables(config)
                self._children.start(mpirun, variables, rank=0, name=MPIRUN, label="")
            else:
                self._start_generation()
        except BaseException:
            self.stop()
            raise

    def _new_children(self) -> Children:
        return Children(self.config, self._console, self._router, self._env, self._folder)

    def _warn_if_alone(self) -> None:
        """The child will not see an outer launcher's variables, and so cannot object itself."""
        config = self.config
        if local_size(config) * rendezvous_of(config).max_nodes > 1 or config.standalone:
            return
        if not lineage.descends_from_rank() and (sign := detection.sign_of_several(os.environ)):
            self._console.say(
                f"starting a job of one process, though {sign} says that this launcher is one of "
                "several. To join the others, give --nnodes and a place to meet. If each is to "
                "run alone, give --standalone."
            )

    def _start_generation(self) -> None:
        while True:
            self._children = self._new_children()
            self._is_meeting = True
            notice = threading.Timer(_QUIET_WAIT, self._say_waiting)
            notice.daemon = True
            notice.start()
            try:
                if self._handler is None:
                    handler = handler_for_job(rendezvous_of(self.config))
                    self._handler = self._cleanup.enter_context(handler)
                info = self._handler.next_rendezvous()
            finally:
                self._is_meeting = False
                notice.cancel()
            self._generation = Generation(
                self.config, self._handler, info, self._children, self._console.say
            )
            try:
                self._restarts_used = self._generation.start(self._restarts_used)
                return
            except Superseded:
                self._end_generation()
            except LaunchError as error:
                self._generation.propose(Verdict(1, f"{socket.gethostname()}: {error}"))
                raise

    def _say_waiting(self) -> None:
        params = rendezvous_of(self.config)
        self._console.say(
            f"waiting up to {join_timeout(params):g} s at {without_secrets(params.endpoint)} "
            f"for a job of {self.config.nnodes} nodes to assemble"
        )

    @property
    def started(self) -> list[Child]:
        return self._children.started if self._children else []

    def watch(self, timeout: float | None = None) -> int | None:
        if self._children is None:
            raise LaunchError("Nothing has been launched. Call launch() first.")
        if self._status is not None:
            return self._status
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            verdict = self._await_verdict(self._children, deadline)
            if verdict is None:
                return None
            self._end_generation()
            restarts_left = self.config.max_restarts - self._restarts_used
            is_due = verdict.is_growth or (verdict.status and restarts_left)
            if self._interruption:
                verdict = verdict if verdict.status else self._interruption
            if self._interruption or not is_due:
                break
            self._restarts_used += not verdict.is_growth
            self._console.say(
                f"restarting ({self._restarts_used} restarts used), since {verdict.report}"
            )
            self._start_generation()
        # A node that was told to stop leaves the rest to restart, or to go on.
        if self._handler and not (
            is_due or (self._generation and self._generation.is_left_running)
        ):
            with contextlib.suppress(RendezvousError):
                self._handler.set_closed()
        self.report, self._status = verdict.report, verdict.status
        return verdict.status

    def _await_verdict(self, children: Children, deadline: float) -> Verdict | None:
        if self._generation:
            try:
                return self._generation.watch(lambda: self._interruption, deadline)
            except RendezvousError:
                if not self._interruption:
                    raise
        while children.running and not self._interruption:
            left = max(0.0, deadline - time.monotonic())
            if failure := children.next_failure(min(1.0, left)):
                return Verdict(failure.status, failure.report.partition("\n")[0])
            if not left and children.running:
                return None
        return self._interruption or Verdict()

    def stop(self) -> None:
        if self._status is None and self._children:
            self.report, self._status = "the launcher was stopped.", 128 + signal.SIGTERM
        try:
            self._end_generation()
        finally:
            self._cleanup.close()

    def send_signal(self, number: int) -> None:
        if self._children:
            self._children.send_signal(number)

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        if signal_name(number) in self.config.signals_to_handle:
            self._first_signal = number
        self._is_urgent = self._interruption is not None and number == signal.SIGINT
        self._interrupt(128 + number, f"got {signal_name(number)}")

    def _on_broken_console(self, error: OSError) -> None:
        status = 128 + signal.SIGPIPE if error.errno == errno.EPIPE else 1
        self._interrupt(status, f"cannot write its output ({error.strerror})")

    def _interrupt(self, status: int, what: str) -> None:
        report = f"the launcher on {socket.gethostname()} {what}."
        self._interruption = self._interruption or Verdict(status, report)
        if self._generation:
            self._generation.stop_retrying()
        if self._children:
            self._children.wake()

    def _end_generation(self) -> None:
        if self._children:
            self._children.stop(
                lambda: self._is_urgent, lambda: self._interruption is not None, self._first_signal
            )
        if self._generation:
            self._generation.close()
