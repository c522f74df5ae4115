"""The one waiting loop: spin, then yield, then sleep."""

import os
import time
from collections.abc import Callable

from rolemaker.transport.doorbell import Doorbell

SPIN = 30e-6  # only where every process has a core
CHECK_AFTER = 500e-6  # shorter waits pay nothing for the checks
CHECK_INTERVAL = 0.04
AWAKE = 2e-3  # yielding any longer takes time from processes that compute
AWAKE_IN_TRANSFER = 0.25  # MPI moves data only while it is called
AWAKE_AFTER_RING = 200e-6  # MPI may need several calls to show the message that rang
SHORT_NAP = 0.015  # when no bell will ring; each waking costs up to 0.2 ms
LONG_NAP = 0.05  # only news of failures waits this long


def wait_until(
    ready: Callable[[], object],
    check: Callable[[], None],
    bell: Doorbell | None = None,
    *,
    spin: float = 0.0,
    awake: float = AWAKE,
    longest_nap: float = LONG_NAP,
    checks_each_nap: bool = False,
    will_ring: bool = True,
) -> None:
    """Return once ``ready()`` is true. ``check`` drives MPI, and raises to give up.

    It spins until ``spin`` seconds have passed, yields until ``awake``, and then naps: on ``bell``
    if there is one, and briefly unless the awaited event ``will_ring`` it.
    """
    began, next_check, ticket = time.monotonic(), CHECK_AFTER, 0
    while not ready():
        waited = time.monotonic() - began
        if waited >= next_check or (checks_each_nap and waited >= awake):
            next_check = waited + min(waited / 4, CHECK_INTERVAL)
            check()
        if waited < awake:
            if waited >= spin:
                os.sched_yield()
        elif bell is None:
            time.sleep(min(waited / 16, longest_nap, SHORT_NAP))
        else:
            nap = waited / (2 if will_ring else 16)  # only a poller must look often at first
            if ticket and bell.sleep(ticket, min(nap, longest_nap)):
                awake = time.monotonic() - began + AWAKE_AFTER_RING
            ticket = bell.arm()  # before the look at the top of the loop, so that no ring is missed


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))
