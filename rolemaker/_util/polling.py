"""The one loop for polling a store or a child process. Waits on MPI are in ``transport``."""

import time
from collections.abc import Iterator

_FIRST_PAUSE = 0.004
_MOST_OVERSLEEP = 1.0  # seconds; a longer oversleep means that the process was suspended


def polls(timeout: float, longest_pause: float = 0.1) -> Iterator[float]:
    """Yield the seconds waited: at once, then after pauses that grow, until the time is up.

    Time for which this process was suspended does not count.
    """
    started = time.monotonic()
    while True:
        yield time.monotonic() - started
        waited = time.monotonic() - started
        if waited >= timeout:
            return
        pause = min(_FIRST_PAUSE + waited / 16, longest_pause, timeout - waited)
        time.sleep(pause)
        started = max(started, time.monotonic() - waited - pause - _MOST_OVERSLEEP)
