"""A whole launch, with the signals that a command gets."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from rolemaker.launch.config import LaunchConfig
from rolemaker.launch.launcher import CollectiveLauncher

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)


class _StoppedWhileMeeting(BaseException):
    """No child runs, and nothing but an exception ends the wait for other nodes."""


def run(config: LaunchConfig) -> int:
    """Launch and watch a job as ``rolemaker launch`` does, and return its exit status.

    The root cause of a failure is printed last. In the main thread, signals are handled meanwhile.
    """
    launcher = CollectiveLauncher(config)
    try:
        with _handling_signals(launcher), launcher:
            launcher.launch()
            status = launcher.watch()
    except _StoppedWhileMeeting as stop:
        return 128 + int(stop.args[0])
    if status:
        launcher._console.say(
            f"the job failed, since {launcher.report}", 2.0 if launcher._interruption else None
        )
    return status


@contextlib.contextmanager
def _handling_signals(launcher: CollectiveLauncher) -> Iterator[None]:
    def handle(number: int, _: object) -> None:
        if number in _FORWARDED:
            launcher.send_signal(number)
        elif launcher._is_meeting:
            raise _StoppedWhileMeeting(number)
        else:
            launcher.interrupt(number)

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (*_STOPPING, *_FORWARDED):
                is_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
