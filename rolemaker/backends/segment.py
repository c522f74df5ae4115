"""The memory that a group's members on one host share, and waiting for a member in it.

Every member takes the same steps in the same order, and publishes how many it has taken in cache
lines that it alone writes. The two areas are used in turn, and each use ends with a wait for
everyone, so nobody overwrites what another may still read. docs/architecture.md has the layout.
"""

import mmap
import os
import threading
import time
from collections.abc import Sequence

import numpy as np

from rolemaker.backends import tuning
from rolemaker.backends.base import Member
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.wire import Bytes

LINE = 128  # two cache lines, which processors fetch together

# The first line holds the bell, and then the number of a call that a member has given up, or 0.
_GIVEN_UP = 1
# A member has a line for even steps and one for odd steps, so that it can fetch the next while the
# others read the last. Each starts with its counter, and a check-in sets these words too.
FINGERPRINT, TAG, LENGTH = 1, 2, 3
_WORDS, _MEMBER_LINES = LINE // 8, 3
IS_WRITING = 2 * _WORDS  # the third line is for what seldom changes


def counter_for(step: int) -> int:
    """The index, among a member's words, of the counter that will show ``step``."""
    return (step & 1) * _WORDS


def whole_lines(nbytes: int) -> int:
    return -(-nbytes // LINE) * LINE


def segment_bytes(count: int, slot_bytes: int, block_bytes: int) -> int:
    return _areas_start(count) + 2 * (count * _slot_stride(slot_bytes) + block_bytes)


def _areas_start(count: int) -> int:
    return (1 + count * _MEMBER_LINES) * LINE


def _slot_stride(slot_bytes: int) -> int:
    """The distance between slots: not a power of two, or all would share the same cache sets."""
    return whole_lines(slot_bytes) + LINE


class Segment:
    """One member's view of the segment. ``ranks`` are the world ranks of all who share it."""

    def __init__(
        self,
        member: Member,
        memory: mmap.mmap,
        ranks: Sequence[int],
        slot_bytes: int,
        block_bytes: int,
    ) -> None:
        context = member.context
        self.count, self.index = count, _ = len(ranks), ranks.index(context.rank)
        self.cores, self.has_cores = context.cores, not context.is_oversubscribed
        self.patience = tuning.PATIENCE if self.has_cores else tuning.PATIENCE_WITHOUT_CORE
        self.messenger, self.note_wait = context.messenger, context.note_wait
        self.bell = Doorbell(memory, 0)
        self.words = memoryview(memory).cast("q")
        start = _areas_start(count)
        self.lines = range(_WORDS, start // 8, _MEMBER_LINES * _WORDS)  # each member's first word
        self.slot_bytes, self.slot_stride = slot_bytes, _slot_stride(slot_bytes)
        self.block = count * self.slot_stride  # the block's offset in an area, after the slots
        everything = np.frombuffer(memory, np.uint8)
        end = segment_bytes(count, slot_bytes, block_bytes)
        self.areas: tuple[Bytes, ...] = tuple(everything[start:end].reshape(2, -1))
        self.spare: Bytes = everything[end:]  # any memory mapped beyond the areas
        self._member, self._ranks = member, ranks

    def wait(self, member: int, step: int) -> None:
        """Wait until ``member`` has reached ``step``.

        This spins and yields first, since most waits take less time than entering the waiting loop.
        """
        words, counter, began = self.words, self.lines[member] + counter_for(step), time.monotonic()
        spin, patience = self.patience
        while words[counter] < step:
            waited = time.monotonic() - began
            if waited > patience or self.messenger.awake_until:  # only the waiting loop drives MPI
                self.wait_at_length(member, step)
            elif waited >= spin:
                os.sched_yield()

    def wait_at_length(self, member: int, step: int) -> None:
        words, work = self.words, self._member.work()

        def has_reached(member: int) -> bool:
            return words[self.lines[member] + counter_for(step)] >= step

        work.arrived = lambda: [rank for at, rank in enumerate(self._ranks) if has_reached(at)]
        peers = (self._ranks[member],)
        self._member.context.wait(work, lambda: has_reached(member), peers, bell=self.bell)

    def give_up(self) -> None:
        """Mark this member's call as failed, so that its caller may change its arrays again.

        Members that have read the arrays must not finish the call, and any that is writing to them
        must stop first. A writer sets ``IS_WRITING`` and then calls ``confirm``, while this method
        sets its mark and then reads ``IS_WRITING``. So at least one of the two sees the other.
        """
        words, work, dead = self.words, self._member.work(), self.messenger.dead
        words[_GIVEN_UP], words[self.lines[self.index] + IS_WRITING] = work.number, 0
        _fence()

        def is_quiet() -> bool:
            lines = zip(self._ranks, self.lines, strict=True)
            return not any(words[at + IS_WRITING] and rank not in dead for rank, at in lines)

        if not is_quiet():
            self._member.context.see_through(work, is_quiet, tuning.BLOCK_BYTES * self.count)

    def confirm(self) -> None:
        """If a member has given this call up, wait for the error that says why."""
        _fence()
        if 0 < self.words[_GIVEN_UP] <= self._member.group.entered:
            self.words[self.lines[self.index] + IS_WRITING] = 0
            self._member.context.wait(self._member.work(), lambda: False, self._ranks)


def _fence() -> None:
    """Keep a load from overtaking the store before it, as taking any lock does."""
    threading.Lock().acquire()
