"""A whole launch, with the signals that a command gets."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from rolemaker.launch.config import LaunchConfig
from rolemaker.launch.launcher import CollectiveLauncher

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


class _StoppedWhileMeeting(BaseException):
    """No child runs, and nothing but an exception ends the wait for other nodes."""


class _CommandLauncher(CollectiveLauncher):
    """A launcher that is the whole program, and so answers signals and has the last word."""

    def on_signal(self, number: int, _: object) -> None:
        if number in _FORWARDED:
            self.send_signal(number)
        elif self._is_meeting:
            raise _StoppedWhileMeeting(number)
        else:
            self.interrupt(number)

    def say_why_it_failed(self) -> None:
        patience = 2.0 if self._interruption else None
        self._console.say(f"the job failed, since {self.report}", patience)


def run(config: LaunchConfig) -> int:
    """Launch and watch a job as ``rolemaker launch`` does, and return its exit status.

    The root cause of a failure is printed last. In the main thread, signals are handled meanwhile.
    """
    launcher = _CommandLauncher(config)
    try:
        with _handling_signals(launcher.on_signal), launcher:
            launcher.launch()
            status = launcher.watch()
    except _StoppedWhileMeeting as stop:
        return 128 + int(stop.args[0])
    if status:
        launcher.say_why_it_failed()
    return status


@contextlib.contextmanager
def _handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (*_STOPPING, *_FORWARDED):
                is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
