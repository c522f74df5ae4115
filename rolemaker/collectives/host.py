"""The path between a group's members on one host: one shared segment, and progress counters.

Every member takes the same steps in the same order, and publishes how many it has taken. Each
word has one writer. Slots and blocks come in pairs that alternate, and each use ends with a wait
for everyone, so nobody overwrites what another may still read.
"""

import mmap
import os
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array
from rolemaker.health.stalls import StallDetector
from rolemaker.health.state import Work
from rolemaker.transport.doorbell import Doorbell
from rolemaker.transport.messenger import Bytes

_LINE = 64  # a cache line. Each member has one for its words, so that none slows another.
_WORDS_IN_LINE = _LINE // 8
# A member's line starts with its counter. These words follow, each as a pair that alternates.
_DIGEST, _LENGTH = 1, 3
# The first line holds the bell (odd when armed), then the step at which a result was last shared.
_SHARED_AT = 1


class Read(NamedTuple):
    """Bytes wanted from the stream that ``source`` sends, from ``offset`` on."""

    source: int
    offset: int
    into: Bytes


class Block(NamedTuple):
    """A typed view of a block, and this member's visits to its lanes."""

    whole: Array
    visits: list[tuple[slice, Array, int]]  # the lane, its view, the predecessor's steps before it


class Host:
    """One member's view of the segment. A member alone on its host gets private memory."""

    @staticmethod
    def segment_bytes(count: int, slot_bytes: int) -> int:
        return (count + 1) * (_LINE + 2 * slot_bytes) + 2 * tuning.BLOCK_BYTES

    def __init__(
        self,
        watch: StallDetector,
        memory: mmap.mmap,
        ranks: Sequence[int],
        index: int,
        slot_bytes: int,
        cores: int,
    ) -> None:
        self.count = count = len(ranks)
        self.index = index
        self.side = 0  # which of each pair of slots the next arrival uses
        self.is_crowded = watch.is_crowded
        self._watch = watch
        self._memory = memory
        self._ranks = ranks
        self._cores = cores
        self._bell = Doorbell(memory, 0)
        self._words = memoryview(memory).cast("q")
        self._counters = [_WORDS_IN_LINE * (1 + at) for at in range(count)]
        self._own = self._counters[index]
        start, everything = _LINE * (count + 1), np.frombuffer(memory, np.uint8)
        self._slots = everything[start : -2 * tuning.BLOCK_BYTES].reshape(2, count + 1, -1)
        self._blocks = list(everything[-2 * tuning.BLOCK_BYTES :].reshape(2, -1))
        offsets = [start + slot_bytes * at for at in range(2 * (count + 1))]
        self._records = [
            [
                (counter + _LENGTH + side, offsets[side * (count + 1) + at])
                for at, counter in enumerate(self._counters)
            ]
            for side in (0, 1)
        ]
        self.turn = 0  # which of the two blocks was used last
        self._step = self._awaited = 0

    def sign(self, wait: Work, digest: int) -> bool:
        """The arrival round, after filling the own slot. True if all have the same digest."""
        words, own, at = self._words, self._own, _DIGEST + self.side
        self.side ^= 1
        words[own + at] = digest
        words[own] = self._step = step = self._step + 1
        is_agreed = True
        for counter in self._counters:
            if words[counter] < step:
                self._await(wait, counter, step)
            if words[counter + at] != digest:
                is_agreed = False
        if words[0] & 1:
            self._bell.ring()  # only now, or each arrival would wake every sleeper
        return is_agreed

    def arrive(self, wait: Work, digest: int, data: bytes) -> list[bytes] | None:
        """Show a slot's worth of bytes and get every member's, or None if the digests differ."""
        words, memory, records = self._words, self._memory, self._records[self.side]
        length, start = records[self.index]
        words[length] = len(data)
        memory[start : start + len(data)] = data
        if self.sign(wait, digest):
            return [memory[start : start + words[length]] for length, start in records]
        return None

    def slots(self, dtype: np.dtype, size: int) -> list[Array]:
        """For each side, one row for each member and a last one for a shared result."""
        return list(self._slots[:, :, : size * dtype.itemsize].view(dtype))

    def is_result_shared(self) -> bool:
        return self._words[_SHARED_AT + self.side] == self._step

    def mark_result_shared(self) -> None:
        """Several members may share at once, since they write the same bytes."""
        self._words[_SHARED_AT + self.side] = self._step

    def from_leader(self, wait: Work, item: Any) -> Any:
        """Give every member the first member's item."""
        block = self._next_block()
        if self.index == 0:
            data = pickle.dumps(item)
            block.data[: len(data)] = data
        self.meet(wait)
        return item if self.index == 0 else pickle.loads(block.data)

    def blocks(self, dtype: np.dtype, size: int) -> list[Block]:
        """Both blocks, cut for ``size`` elements.

        Lanes start at evenly spaced members and pass once round the ring.
        """
        count, index = self.count, self.index
        lanes = tuning.lanes(size * dtype.itemsize, count, self._cores)

        def position(member: int, lane: int) -> int:
            return (member - lane * count // lanes) % count

        def order(member: int) -> list[int]:
            return sorted(range(lanes), key=lambda lane: position(member, lane))

        before = order(index - 1)
        visits = [
            (
                slice(size * lane // lanes, size * (lane + 1) // lanes),
                position(index, lane) and before.index(lane) + 1,
            )
            for lane in order(index)
        ]
        views = [block[: size * dtype.itemsize].view(dtype) for block in self._blocks]
        return [Block(view, [(cut, view[cut], steps) for cut, steps in visits]) for view in views]

    def reduce(
        self,
        wait: Work,
        part: Array,
        combine: np.ufunc,
        blocks: Sequence[Block],
        across_hosts: Callable[[Work, Array, np.ufunc], None] | None,
    ) -> Array:
        """Combine one block's worth. The result is valid until the next call.

        Each member adds its input straight into the block. The order is fixed, so the bits are.
        """
        self.turn ^= 1
        whole, visits = blocks[self.turn]
        words, before, base = self._words, self._counters[self.index - 1], self._step
        for cut, lane, steps_before in visits:
            if not steps_before:
                lane[...] = part[cut]
            else:
                if words[before] < base + steps_before:
                    self._await(wait, before, base + steps_before)
                combine(lane, part[cut], out=lane, dtype=lane.dtype, casting="unsafe")
            words[self._own] = self._step = self._step + 1
            if words[0] & 1:
                self._bell.ring()
        self._await_all(wait)
        if across_hosts:
            if self.index == 0:
                across_hosts(wait, whole, combine)
            self.meet(wait)
        return whole

    def move(
        self, wait: Work, lengths: Sequence[int], stream: Sequence[Bytes], reads: Sequence[Read]
    ) -> None:
        """Pass each member's stream, of ``lengths[member]`` bytes, through a window of a block."""
        senders = [member for member, length in enumerate(lengths) if length]
        window = tuning.BLOCK_BYTES // len(senders) // _LINE * _LINE
        starts = {member: window * at for at, member in enumerate(senders)}
        for passed in range(0, max(lengths), window):
            block = self._next_block()
            offset = 0
            for piece in stream:
                low, high = max(offset, passed), min(offset + piece.size, passed + window)
                if low < high:
                    at = starts[self.index] - passed
                    block[at + low : at + high] = piece[low - offset : high - offset]
                offset += piece.size
            self.meet(wait)
            for source, offset, into in reads:
                low, high = max(offset, passed), min(offset + into.size, passed + window)
                if low < high:
                    at = starts[source] - passed
                    into[low - offset : high - offset] = block[at + low : at + high]

    def _next_block(self) -> Bytes:
        self.turn ^= 1
        return self._blocks[self.turn]

    def meet(self, wait: Work) -> None:
        """Take a step, and wait until everyone has."""
        self._words[self._own] = self._step = self._step + 1
        self._await_all(wait)
        self._bell.ring()

    def _await_all(self, wait: Work) -> None:
        words, step = self._words, self._step
        for counter in self._counters:
            if words[counter] < step:
                self._await(wait, counter, step)

    def _await(self, wait: Work, counter: int, step: int) -> None:
        # Most waits end within these tries, for less than entering the waiting loop costs.
        words = self._words
        if self.is_crowded:
            until = time.monotonic() + tuning.QUICK_YIELDING
            while time.monotonic() < until:
                os.sched_yield()
                if words[counter] >= step:
                    return
        else:
            for _ in range(tuning.QUICK_SPINS):
                if words[counter] >= step:
                    return
        self._await_at_length(wait, counter, step)

    def _await_at_length(self, wait: Work, counter: int, step: int) -> None:
        self._awaited, wait.arrived = step, self._arrived
        self._watch.wait(wait, lambda: self._words[counter] >= step, self._bell)

    def _arrived(self) -> list[int]:
        counters = zip(self._ranks, self._counters, strict=True)
        return [rank for rank, counter in counters if self._words[counter] >= self._awaited]
