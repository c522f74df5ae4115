"""The memory that a group's members on one host share, and how they keep in step in it.

Every member takes the same steps in the same order, and publishes how many it has taken. Each word
has one writer. Slots and blocks are used in rotation, and each use ends with a wait for everyone,
so nobody overwrites what another may still read. docs/architecture.md has the layout.
"""

import mmap
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rolemaker.backends import tuning
from rolemaker.backends.base import Array, Member
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.wire import Bytes

LINE = 64  # a cache line. Each member has one for its words, so that none slows another.
_WORDS_IN_LINE = LINE // 8
# A member's line starts with its counter. These words follow, each once for either parity.
_FINGERPRINT, _LENGTH = 1, 3
# The first line holds the bell (odd when armed), then the step at which a result was last shared.
_SHARED_AT = 1


class Visit(NamedTuple):
    """One member's turn at one lane of a block."""

    cut: slice
    lane: Array
    steps_before: int  # that its predecessor in the ring must have taken; 0 if it starts the lane


class Block(NamedTuple):
    whole: Array
    visits: list[Visit]


def segment_bytes(count: int, slot_bytes: int, block_bytes: int) -> int:
    return (count + 1) * (LINE + 2 * slot_bytes) + block_bytes


class Segment:
    """One member's view. ``ranks`` are the world ranks of those that share it."""

    def __init__(
        self, member: Member, memory: mmap.mmap, ranks: Sequence[int], slot_bytes: int
    ) -> None:
        self.count = count = len(ranks)
        self.index = ranks.index(member.context.rank)
        self.slot_bytes = slot_bytes
        self.parity = 0  # which of each pair of slots the next check-in uses
        self.is_oversubscribed = member.context.is_oversubscribed
        self._member, self._memory = member, memory
        self._messenger = member.context.messenger
        self._bell = Doorbell(memory, 0)
        self._words = memoryview(memory).cast("q")
        self._counters = [_WORDS_IN_LINE * (1 + at) for at in range(count)]
        self._ranks = dict(zip(self._counters, ranks, strict=True))
        self._own = self._counters[self.index]
        self._others = [counter for counter in self._counters if counter != self._own]
        start, end = LINE * (count + 1), segment_bytes(count, slot_bytes, 0)
        everything = np.frombuffer(memory, np.uint8)
        self._slots = everything[start:end].reshape(2, count + 1, -1)
        self.blocks: list[Bytes] = [
            everything[at : at + tuning.BLOCK_BYTES]
            for at in range(end, everything.size, tuning.BLOCK_BYTES)
        ]
        self._records = [
            [
                (counter + _LENGTH + parity, start + slot_bytes * (parity * (count + 1) + at))
                for at, counter in enumerate(self._counters)
            ]
            for parity in (0, 1)
        ]
        self._step = 0

    def barrier(self, fingerprint: int) -> bool:
        """Check in, after filling the own slot. True if all show the same fingerprint."""
        words, own, at = self._words, self._own, _FINGERPRINT + self.parity
        self.parity ^= 1
        words[own + at] = fingerprint
        words[own] = self._step = step = self._step + 1
        is_agreed = True
        for counter in self._others:
            if words[counter] < step:
                self._await(counter, step)
            if words[counter + at] != fingerprint:
                is_agreed = False
        if words[0] & 1:
            self._bell.ring()  # only now, or each arrival would wake every sleeper
        return is_agreed

    def check_in(self, fingerprint: int, record: bytes) -> list[bytes] | None:
        words, memory, records = self._words, self._memory, self._records[self.parity]
        length, start = records[self.index]
        words[length] = len(record)
        memory[start : start + len(record)] = record
        if self.barrier(fingerprint):
            return [memory[start : start + words[length]] for length, start in records]
        return None

    def synchronize(self) -> None:
        """Take a step, and wait until everyone has."""
        self._words[self._own] = self._step = self._step + 1
        self._await_all()
        self._bell.ring()

    def slots(self, dtype: np.dtype, size: int) -> list[Array]:
        """For each parity, one row for each member and a last one for a shared result."""
        return list(self._slots[:, :, : size * dtype.itemsize].view(dtype))

    def is_result_shared(self) -> bool:
        return self._words[_SHARED_AT + self.parity] == self._step

    def mark_result_shared(self) -> None:
        """Several members may share at once, since they write the same bytes."""
        self._words[_SHARED_AT + self.parity] = self._step

    def lanes(self, block: Bytes, dtype: np.dtype, size: int) -> Block:
        """A block cut for ``accumulate``.

        Lanes start at evenly spaced members, and each passes once round the ring.
        """
        count, index = self.count, self.index
        lanes = tuning.lanes(size * dtype.itemsize, count, self._member.context.cores)

        def position(member: int, lane: int) -> int:
            return (member - lane * count // lanes) % count

        def order(member: int) -> list[int]:
            return sorted(range(lanes), key=lambda lane: position(member, lane))

        whole, before, visits = block[: size * dtype.itemsize].view(dtype), order(index - 1), []
        for lane in order(index):
            cut = slice(size * lane // lanes, size * (lane + 1) // lanes)
            visits.append(Visit(cut, whole[cut], position(index, lane) and before.index(lane) + 1))
        return Block(whole, visits)

    def accumulate(self, part: Array, combine: np.ufunc, block: Block) -> None:
        """Each member adds its input straight into the block, in an order that never varies."""
        words, before, base = self._words, self._counters[self.index - 1], self._step
        for cut, lane, steps_before in block.visits:
            if not steps_before:
                lane[...] = part[cut]
            else:
                if words[before] < base + steps_before:
                    self._await(before, base + steps_before)
                combine(lane, part[cut], out=lane, dtype=lane.dtype, casting="unsafe")
            words[self._own] = self._step = self._step + 1
            if words[0] & 1:
                self._bell.ring()
        self._await_all()

    def _await_all(self) -> None:
        words, step = self._words, self._step
        for counter in self._others:
            if words[counter] < step:
                self._await(counter, step)

    def _await(self, counter: int, step: int) -> None:
        # Most waits end within these tries, for less than entering the waiting loop costs.
        words = self._words
        if self._messenger.awake_until:
            pass  # MPI has data to move, and only that loop drives it
        elif self.is_oversubscribed:
            until = time.monotonic() + tuning.QUICK_YIELDING
            while time.monotonic() < until:
                os.sched_yield()
                if words[counter] >= step:
                    return
        else:
            for _ in range(tuning.QUICK_SPINS):
                if words[counter] >= step:
                    return
        self._await_at_length(counter, step)

    def _await_at_length(self, counter: int, step: int) -> None:
        words, work = self._words, self._member.work()
        work.arrived = lambda: [rank for at, rank in self._ranks.items() if words[at] >= step]
        peers = (self._ranks[counter],)
        self._member.context.wait(work, lambda: words[counter] >= step, peers, bell=self._bell)
