"""One node's part in a job, from the first generation to the last."""

import contextlib
import errno
import os
import signal
import socket
import tempfile
import threading

from rolemaker._util import descendants
from rolemaker._util.wording import without_secrets
from rolemaker.cluster import detection
from rolemaker.errors import LaunchError, RendezvousError
from rolemaker.launch import open_mpi
from rolemaker.launch.children import Children, signal_name
from rolemaker.launch.config import (
    LaunchConfig,
    local_size,
    rendezvous_of,
)
from rolemaker.launch.console import Console
from rolemaker.launch.generation import Generation, Superseded, Verdict
from rolemaker.launch.guard import Guard
from rolemaker.launch.placement import inherited
from rolemaker.mpi import lineage
from rolemaker.rendezvous import RendezvousHandler, get_rendezvous_handler
from rolemaker.rendezvous.parameters import join_timeout

_QUIET_WAIT = 10.0


class CollectiveLauncher:
    """This node's processes: ``launch()``, then ``watch()``, and ``stop()`` in any case.

    A context manager that stops at the end. After ``watch``, ``report`` holds the root cause of a
    failure.
    """

    def __init__(self, config: LaunchConfig) -> None:
        self.config = config
        self.report = ""
        self._is_meeting = False  # blocked until other nodes come, with no child running
        self._console = Console(self._on_broken_console)
        self._cleanup = contextlib.ExitStack()
        self._handler: RendezvousHandler | None = None
        self._generation: Generation | None = None
        self._children: Children | None = None
        self._interruption: Verdict | None = None
        self._is_urgent = False
        self._restarts_used = 0

    def launch(self) -> None:
        """Meet the other nodes, and start this node's processes."""
        if self._children:
            raise LaunchError("This launcher has been used. Make a new one.")
        config, cleanup, mark = self.config, self._cleanup, descendants.new_mark()
        self._warn_if_alone()
        try:
            mpirun = open_mpi.command(config)
            self._folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rolemaker-"))
            self._env = descendants.with_mark(inherited(config, os.environ), mark)
            cleanup.callback(Guard(mark, config.grace, self._folder).dismiss)
            if mpirun:
                self._children = Children(config, self._console, self._env, self._folder)
                self._children.start(
                    mpirun, open_mpi.variables(config), rank=0, name="mpirun", label=""
                )
            else:
                self._start_generation()
        except BaseException:
            self.stop()
            raise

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
            self._children = Children(self.config, self._console, self._env, self._folder)
            self._is_meeting = True
            notice = threading.Timer(_QUIET_WAIT, self._say_waiting)
            notice.daemon = True
            notice.start()
            try:
                if self._handler is None:
                    handler = get_rendezvous_handler(rendezvous_of(self.config))
                    self._handler = self._cleanup.enter_context(handler)
                info = self._handler.next_rendezvous()
            finally:
                self._is_meeting = False
                notice.cancel()
            self._generation = Generation(self.config, self._handler, info, self._children)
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

    def watch(self) -> int:
        """Wait for the job to end, restarting it as configured, and return its exit status."""
        if self._children is None:
            raise LaunchError("Nothing has been launched. Call launch() first.")
        while True:
            verdict = self._await_verdict(self._children)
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
        if self._handler and not is_due:  # a node that was told to stop leaves the rest to go on
            with contextlib.suppress(RendezvousError):
                self._handler.set_closed()
        self.report = verdict.report
        return verdict.status

    def _await_verdict(self, children: Children) -> Verdict:
        if self._generation:
            try:
                return self._generation.watch(lambda: self._interruption)
            except RendezvousError:
                if not self._interruption:
                    raise
        while children.running and not self._interruption:
            if failure := children.next_failure(1.0):
                return Verdict(failure.status, failure.report.partition("\n")[0])
        return self._interruption or Verdict()

    def stop(self) -> None:
        """End this node's processes and their descendants, and remove temporary files."""
        try:
            self._end_generation()
        finally:
            self._cleanup.close()

    def send_signal(self, number: int) -> None:
        """Signal each process. Safe in a signal handler."""
        if self._children:
            self._children.send_signal(number)

    def interrupt(self, number: int = signal.SIGTERM) -> None:
        """Have ``watch`` stop the job as if for that signal; a second SIGINT skips the grace
        period. Safe in a signal handler or another thread."""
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
            self._children.stop(lambda: self._is_urgent, lambda: self._interruption is not None)
        if self._generation:
            self._generation.close()

    def __enter__(self) -> "CollectiveLauncher":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
