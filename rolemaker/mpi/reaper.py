"""A program that ends the processes which have not exited in time.

Usage: reaper.py SECONDS_TO_SIGTERM SECONDS_TO_SIGKILL PIDFD...
"""

import contextlib
import select
import signal
import sys
import time


def reap(schedule: dict[int, float], pidfds: list[int]) -> None:
    """Send each signal, at its time from now, to those that still run."""
    poller, began = select.poll(), time.monotonic()
    for pidfd in pidfds:
        poller.register(pidfd, select.POLLIN)
    for number, seconds in schedule.items():
        while pidfds and (left := began + seconds - time.monotonic()) > 0:
            for pidfd, _ in poller.poll(1000 * left):
                poller.unregister(pidfd)
                pidfds.remove(pidfd)
        for pidfd in pidfds:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, number)


if __name__ == "__main__":
    term, kill = map(float, sys.argv[1:3])
    # A stopped process gets its chance too.
    reap({signal.SIGCONT: 0, signal.SIGTERM: term, signal.SIGKILL: kill}, [*map(int, sys.argv[3:])])
