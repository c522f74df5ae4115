"""A program that kills the processes which have not exited in time: reaper.py SECONDS PIDFD..."""

import contextlib
import select
import signal
import sys
import time


def reap(seconds: float, pidfds: set[int]) -> None:
    def send(number: int) -> None:
        for pidfd in pidfds:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, number)

    send(signal.SIGCONT)  # a stopped process gets its chance too
    poller, until = select.poll(), time.monotonic() + seconds
    for pidfd in pidfds:
        poller.register(pidfd, select.POLLIN)
    while pidfds and (left := until - time.monotonic()) > 0:
        for pidfd, _ in poller.poll(1000 * left):
            poller.unregister(pidfd)
            pidfds.remove(pidfd)
    send(signal.SIGKILL)


if __name__ == "__main__":
    reap(float(sys.argv[1]), set(map(int, sys.argv[2:])))
