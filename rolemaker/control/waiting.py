"""The one waiting loop: spin, then yield, then sleep."""

import os
import time
from collections.abc import Callable

from rolemaker.control.doorbell import Doorbell

SPINS = 100  # about 10 µs; used only where every process has a core
CHECK_AFTER = 300e-6  # shorter waits pay nothing for the checks
AWAKE = 2e-3  # yielding any longer takes time from processes that compute
AWAKE_IN_TRANSFER = 0.25  # MPI moves data only while it is called
AWAKE_AFTER_RING = 200e-6  # MPI may need several calls to show the message that rang
NAP_WITH_BELL = 0.02  # only news of failures and other people's sends wait this long
NAP_WITHOUT_BELL = 0.004  # polling each millisecond costs over 2% of a core


def wait_until(
    ready: Callable[[], object],
    check: Callable[[], None],
    bell: Doorbell | None = None,
    spins: int = 0,
    awake: float = AWAKE,
    longest_nap: float | None = None,
) -> None:
    """Return once ``ready()`` is true. ``check`` drives MPI, and raises to give up."""
    for _ in range(spins):
        if ready():
            return
    began = time.monotonic()
    while not ready():
        waited = time.monotonic() - began
        if waited > CHECK_AFTER:
            check()
        if waited < awake:
            os.sched_yield()
            continue
        nap = min(waited / 16, longest_nap or (NAP_WITH_BELL if bell else NAP_WITHOUT_BELL))
        if bell is None:
            time.sleep(nap)
            continue
        ticket = bell.arm()
        if ready():
            return
        if bell.sleep(ticket, nap):
            awake = time.monotonic() - began + AWAKE_AFTER_RING


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))
