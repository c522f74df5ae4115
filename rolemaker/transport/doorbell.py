"""A word of shared memory that sleepers block on."""

import ctypes
import functools
import mmap
from collections.abc import Callable

from rolemaker._util import compiled

_SYS_FUTEX = compiled.core.SYS_FUTEX if compiled.core else 202  # 202 is x86-64's number
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_EVERYONE = 2**31 - 1


@functools.cache
def _syscall() -> Callable[..., int]:
    return ctypes.CDLL(None).syscall


class Doorbell:
    """A futex word that is odd while someone sleeps, so that only then does a ring cost a system
    call.

    The word is not updated atomically. A lost ring makes one sleep last its full time, and does no
    other harm.
    """

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._word = ctypes.c_uint32.from_buffer(memory, offset)

    def arm(self) -> int:
        """Ask to be woken, and return a ticket for ``sleep``.

        Test the awaited state once more before sleeping.
        """
        self._word.value = ticket = self._word.value | 1
        return ticket

    def sleep(self, ticket: int, seconds: float) -> bool:
        """Sleep for less than a second, or until a ring or a signal. True if it rang."""
        limit = (ctypes.c_long * 2)(0, int(seconds * 1e9))
        _syscall()(_SYS_FUTEX, ctypes.byref(self._word), _FUTEX_WAIT, ticket, limit)
        return self._word.value != ticket

    def ring(self) -> None:
        value = self._word.value
        if value & 1:
            self._word.value = value + 1
            _syscall()(_SYS_FUTEX, ctypes.byref(self._word), _FUTEX_WAKE, _EVERYONE)
