"""The one waiting loop: spin, then yield, then sleep."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rolemaker.transport.doorbell import Doorbell

if TYPE_CHECKING:
    from rolemaker.transport.messenger import Messenger

SPIN = 30e-6  # only where every process has a core
CHECK_AFTER = 500e-6  # shorter waits pay nothing for the checks
CHECK_INTERVAL = 0.04
AWAKE = 2e-3  # yielding any longer takes time from processes that compute
# Replaces AWAKE for a wait that should sleep early. A process that keeps yielding still gets its
# full share of a core, and takes that share from a process with work to do.
BRIEFLY_AWAKE = 30e-6
AWAKE_AFTER_RING = 200e-6  # MPI may need several calls to deliver the message that rang the bell
SHORT_SLEEP = 0.015  # when no bell will ring; each waking costs up to 0.2 ms
LONG_SLEEP = 0.08  # the longest sleep on a bell; only news of failures waits this long


def wait_until(
    ready: Callable[[], object],
    check: Callable[[], None] | None = None,
    messenger: "Messenger | None" = None,
    source: int | None = None,
    bell: Doorbell | None = None,
    spin: float = 0.0,
    awake: float = AWAKE,
    longest_sleep: float = LONG_SLEEP,
    will_ring: bool = True,
) -> None:
    """Return once ``ready()`` is true. ``check`` is called now and then, and raises to give up.

    The loop spins for ``spin`` seconds, yields until ``awake`` seconds, and then sleeps, on
    ``bell`` if there is one. Sleeps are short unless the awaited event ``will_ring`` the bell.

    Each turn drives ``messenger``, which reads only from ``source`` until the first check. The
    ``awake`` seconds start again for as long as the messenger has a transfer in flight.
    """
    began = quiet_since = time.monotonic()
    next_check, ticket, alerts = CHECK_AFTER, 0, 0
    while True:
        if messenger:
            messenger.progress(source)
        if ready():
            return
        now = time.monotonic()
        waited = now - began
        is_transferring = messenger is not None and now < messenger.awake_until
        if messenger and messenger.alerts != alerts and waited >= CHECK_AFTER:
            next_check, alerts, is_transferring = 0.0, messenger.alerts, False
        # A check takes as long as moving half a megabyte, so a transfer puts the first one off.
        if waited >= next_check and (waited >= CHECK_INTERVAL or not is_transferring):
            next_check, source = waited + min(waited / 4, CHECK_INTERVAL), None
            if check:
                check()
            if ready():  # a check drives MPI too
                return
        if messenger and now < messenger.awake_until:
            quiet_since = now
        quiet = now - quiet_since
        if quiet < awake:
            if waited >= spin:
                os.sched_yield()
        elif bell is None:
            time.sleep(min(quiet / 16, longest_sleep, SHORT_SLEEP))
        else:
            # If no ring will come, keep the first sleeps short so as to notice the event soon.
            pause = max(quiet, AWAKE) / 2 if will_ring else quiet / 16
            if ticket and bell.sleep(ticket, min(pause, longest_sleep)):
                quiet_since = time.monotonic() - awake + min(awake, AWAKE_AFTER_RING)
            ticket = bell.arm()  # before the test at the top of the loop, so that no ring is missed


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))
