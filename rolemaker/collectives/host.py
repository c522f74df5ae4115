"""The path between a group's members on one host: one shared segment, and progress counters.

Every member takes the same steps in the same order, and publishes how many it has taken. Each
word has one writer. Slots and blocks come in pairs that alternate, and each use ends with a wait
for everyone, so nobody overwrites what another may still read.
"""

import functools
import mmap
import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.payload import Array
from rolemaker.control.doorbell import Doorbell
from rolemaker.control.mailbox import Bytes
from rolemaker.control.state import Wait
from rolemaker.control.watch import Watch

_LINE = 64  # a cache line: counters that share one would slow each other
_WORD = 8


class Read(NamedTuple):
    """Bytes wanted from the stream that ``source`` sends, from ``offset`` on."""

    source: int
    offset: int
    into: Bytes


def _slot_bytes(group_size: int) -> int:
    record = tuning.inline_bytes(group_size) + tuning.RECORD_OVERHEAD
    return -(-(_WORD + record) // _LINE) * _LINE


class Host:
    """One member's view of the segment. A member alone on its host gets private memory."""

    @staticmethod
    def segment_bytes(count: int, group_size: int) -> int:
        return 2 * tuning.BLOCK_BYTES + _LINE * (count + 1) + 2 * count * _slot_bytes(group_size)

    def __init__(
        self,
        watch: Watch,
        memory: mmap.mmap,
        ranks: Sequence[int],
        index: int,
        group_size: int,
        cores: int,
    ) -> None:
        self.count = count = len(ranks)
        self.index = index
        self._watch = watch
        self._memory = memory
        self._ranks = ranks
        self._most_lanes = min(count, cores)
        self._words = memoryview(memory).cast("q")
        self._blocks = np.frombuffer(memory, np.uint8, 2 * tuning.BLOCK_BYTES).reshape(2, -1)
        start = 2 * tuning.BLOCK_BYTES
        self._bell = Doorbell(memory, start)
        self._counters = [(start + _LINE * (1 + at)) // _WORD for at in range(count)]
        self._own_counter = self._counters[index]
        start += _LINE * (count + 1)
        size = _slot_bytes(group_size)
        offsets = [start + size * at for at in range(2 * count)]
        slots = [(offset // _WORD, offset + _WORD) for offset in offsets]  # length word, data
        self._slots, self._other_slots = slots[:count], slots[count:]
        self._step = self._awaited = self._turn = 0

    def arrive(self, wait: Wait, record: bytes) -> list[bytes]:
        """Show one small record, and get every member's."""
        words, memory = self._words, self._memory
        slots = self._slots
        self._slots, self._other_slots = self._other_slots, slots
        length, start = slots[self.index]
        words[length] = len(record)
        memory[start : start + len(record)] = record
        self._meet(wait)
        return [memory[start : start + words[length]] for length, start in slots]

    def from_leader(self, wait: Wait, records: list[bytes]) -> list[bytes]:
        """Give every member the first member's records."""
        block = self._next_block()
        if self.index == 0:
            data = pickle.dumps(records)
            block.data[: len(data)] = data
        self._meet(wait)
        return records if self.index == 0 else pickle.loads(block.data)

    def reduce(
        self,
        wait: Wait,
        source: Array,
        combine: np.ufunc,
        dtype: np.dtype,
        across_hosts: Callable[[Array], None] | None,
        deliver: Callable[[Array, int], None],
    ) -> None:
        """Combine flat arrays block by block, and ``deliver`` each block with its offset.

        Each member adds its input straight into the block. The order is fixed, so the bits are.
        """
        before = self._counters[self.index - 1]
        length = tuning.BLOCK_BYTES // dtype.itemsize
        for offset in range(0, source.size, length):
            part = source[offset : offset + length]
            block = self._next_block()[: part.size * dtype.itemsize].view(dtype)
            lanes = max(1, min(self._most_lanes, block.nbytes // tuning.LANE_BYTES))
            base = self._step
            for lane, steps_before in _lane_order(self.count, lanes, self.index):
                cut = slice(part.size * lane // lanes, part.size * (lane + 1) // lanes)
                target = block[cut]
                if steps_before:
                    self._await(wait, [before], base + steps_before)
                    combine(target, part[cut], out=target, dtype=dtype, casting="unsafe")
                else:
                    target[...] = part[cut]
                self._step += 1
                self._words[self._own_counter] = self._step
                self._bell.ring()
            self._await(wait, self._counters, self._step)
            if across_hosts:
                if self.index == 0:
                    across_hosts(block)
                self._meet(wait)
            deliver(block, offset)

    def move(
        self, wait: Wait, lengths: Sequence[int], stream: Sequence[Bytes], reads: Sequence[Read]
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
            self._meet(wait)
            for source, offset, into in reads:
                low, high = max(offset, passed), min(offset + into.size, passed + window)
                if low < high:
                    at = starts[source] - passed
                    into[low - offset : high - offset] = block[at + low : at + high]

    def _next_block(self) -> Bytes:
        self._turn ^= 1
        return self._blocks[self._turn]  # type: ignore[no-any-return]

    def _meet(self, wait: Wait) -> None:
        """Take a step, and wait until everyone has."""
        self._words[self._own_counter] = self._step = step = self._step + 1
        self._await(wait, self._counters, step)
        self._bell.ring()  # only now, or each arrival would wake every sleeper

    def _await(self, wait: Wait, counters: Sequence[int], step: int) -> None:
        words = self._words
        for counter in counters:
            if words[counter] < step:
                self._awaited, wait.arrived = step, self._arrived
                self._watch.wait(wait, lambda: words[counter] >= step, self._bell)  # noqa: B023

    def _arrived(self) -> list[int]:
        counters = zip(self._ranks, self._counters, strict=True)
        return [rank for rank, counter in counters if self._words[counter] >= self._awaited]


@functools.cache
def _lane_order(count: int, lanes: int, index: int) -> list[tuple[int, int]]:
    """The lanes in the order that a member visits them, each with the number of steps that the
    member before it must have taken (0 where this member starts the lane).

    Lanes start at evenly spaced members and pass once round the ring.
    """

    def position(member: int, lane: int) -> int:
        return (member - lane * count // lanes) % count

    def order(member: int) -> list[int]:
        return sorted(range(lanes), key=lambda lane: position(member, lane))

    before = order(index - 1)
    return [(lane, position(index, lane) and before.index(lane) + 1) for lane in order(index)]
