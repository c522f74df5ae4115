"""Running a launch from start to end as a command does, with signal handling."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

from rolemaker._util import descendants
from rolemaker.launch.config import LaunchConfig
from rolemaker.launch.launcher import Launcher
from rolemaker.store.errors import RendezvousGracefulExitError

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


class _StoppedWhileMeeting(BaseException):
    """Raised by the signal handler to end the wait for other nodes, when no child is running."""


class _CommandLauncher(Launcher):
    """A launcher that is the whole program, so it handles signals and prints how the job ended."""

    def on_signal(self, number: int, _: object) -> None:
        is_named = signal.Signals(number).name in self.config.signals_to_handle
        if number == signal.SIGTSTP and not is_named:
            self._suspend()
        elif number in _FORWARDED and not is_named:
            self.send_signal(number)
        elif self._is_meeting:
            raise _StoppedWhileMeeting(number)
        else:
            self.interrupt(number)

    def _suspend(self) -> None:
        """Stop the children along with the launcher. Ctrl-Z does not reach them, since each has a
        session of its own."""
        with descendants.suspended([self._mark]):
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            try:
                signal.raise_signal(signal.SIGTSTP)  # returns after SIGCONT
            finally:
                signal.signal(signal.SIGTSTP, handler)

    def say_how_it_ended(self, status: int) -> None:
        patience = 2.0 if self._interruption else None
        if status and self._generation and self._generation.is_left_running:
            self._console.say(f"this node has left the job, since {self.report}", patience)
        elif status:
            self._console.say(f"the job failed, since {self.report}", patience)
        elif self.report:
            self._console.say(self.report, patience)


def run(config: LaunchConfig) -> int:
    """Launch and watch a job as ``rolemaker launch`` does, and return its exit status.

    At the end it prints the root cause of a failure, or else the processes that the job lost. If
    called in the main thread, it handles signals meanwhile.
    """
    launcher = _CommandLauncher(config)
    try:
        named = [signal.Signals[name] for name in config.signals_to_handle]
        with _handling_signals(launcher.on_signal, named):
            try:
                launcher.launch()
                status = launcher.watch() or 0
            finally:
                launcher.stop()
    except RendezvousGracefulExitError:
        return 0
    except _StoppedWhileMeeting as stop:
        return 128 + int(stop.args[0])
    launcher.say_how_it_ended(status)
    return status


@contextlib.contextmanager
def _handling_signals(
    handle: Callable[[int, object], None], named: Sequence[int]
) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in {*_STOPPING, *_FORWARDED, signal.SIGTSTP, *named}:
                is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup
                if not (is_ignored and number in (signal.SIGHUP, signal.SIGTSTP)):
                    restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
