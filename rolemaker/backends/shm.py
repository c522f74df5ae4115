"""Collectives among the members of one host. A "local" group, of one, has a private segment."""

import math

import numpy as np

from rolemaker.backends import tuning
from rolemaker.backends.base import Array, CopyKernel, Move, ReduceKernel, Rule, Shares
from rolemaker.backends.reducing import deliver, deliver_overlap, own_start, piecewise_target
from rolemaker.backends.segment import LINE, Segment

BLOCK_BYTES = 2 * tuning.BLOCK_BYTES  # one is filled while the other is emptied


class ShmBackend:
    def __init__(self, segment: Segment) -> None:
        self.name = "shm" if segment.count > 1 else "local"
        self.record_bytes = segment.slot_bytes
        self.moved_record_bytes = min(segment.slot_bytes, tuning.MOVED_IN_RECORD_BYTES)
        self.barrier, self.check_in = segment.barrier, segment.check_in
        self._segment = segment
        self._last = 0  # the block that was used last

    def close(self) -> None:
        """The memory goes with the last reference to it."""

    def prepare_reduction(self, rule: Rule, shape: tuple[int, ...], shares: Shares) -> ReduceKernel:
        start = own_start(shares, self._segment.index)
        if math.prod(shape) * rule.work.itemsize <= self.record_bytes:
            return self._one_shot_reduction(rule, shape, start)
        return self._chunked_ring_reduction(rule, math.prod(shape), start)

    def _one_shot_reduction(self, rule: Rule, shape: tuple[int, ...], start: int) -> ReduceKernel:
        """One wait: each member fills its slot, then combines all of them."""
        segment, combine, dtype = self._segment, rule.combine, rule.work
        is_final, is_pair = rule.op != "mean" and rule.work == rule.result, segment.count == 2
        is_oversubscribed = segment.is_oversubscribed
        views = [
            (
                *(rows[at].reshape(shape) for at in (segment.index, 0, 1, -1)),
                rows[:-1].reshape(segment.count, *shape),
            )
            for rows in segment.slots(rule.work, math.prod(shape))
        ]

        def kernel(fingerprint: int, x: Array, room: Array, divisor: float) -> bool:
            own, first, second, shared, stack = views[segment.parity]
            own[...] = x
            if not segment.barrier(fingerprint):
                return False
            is_direct = is_final and room.shape == shape and room.dtype is dtype
            if is_direct and is_pair:
                combine(first, second, out=room)
            elif is_direct and not is_oversubscribed and room.flags.c_contiguous:
                combine.reduce(stack, 0, dtype, room)
            elif is_oversubscribed and segment.is_result_shared():
                deliver(rule, shared, room, divisor, start)
            elif room.size:
                total = combine(first, second) if is_pair else combine.reduce(stack, 0, dtype)
                if (
                    is_oversubscribed
                ):  # members take turns on the cores, so the first saves the rest
                    shared[...] = total
                    segment.mark_result_shared()
                deliver(rule, total, room, divisor, start)
            return True

        return kernel

    def _chunked_ring_reduction(self, rule: Rule, size: int, start: int) -> ReduceKernel:
        """Any size, a block at a time."""
        segment, itemsize = self._segment, rule.work.itemsize
        has_cores = not segment.is_oversubscribed
        length = tuning.part_bytes(size * itemsize, segment.count, has_cores) // itemsize
        blocks = {
            part: [segment.lanes(block, rule.work, part) for block in segment.blocks]
            for part in {length, size % length}
        }

        def kernel(fingerprint: int, x: Array, room: Array, divisor: float) -> bool:
            is_one_part = size == length and room.flags.c_contiguous
            target = room if is_one_part else piecewise_target(x, room)
            if not segment.barrier(fingerprint):
                return False
            source, result = x.ravel(), target.ravel()
            with np.errstate(all="ignore"):  # an overflow that raised would strand the others
                for offset in range(0, size, length):
                    part = source[offset : offset + length]
                    self._last ^= 1
                    block = blocks[part.size][self._last]
                    segment.accumulate(part, rule.combine, block)
                    deliver_overlap(rule, block.whole, offset, result, start, divisor)
            if target is not room:
                room[...] = target
            return True

        return kernel

    def prepare_copy(self, dtype: np.dtype, shape: tuple[int, ...], root: int | None) -> CopyKernel:
        segment, size = self._segment, math.prod(shape)
        rows = segment.count if root is None else 1
        own_row = segment.index if root is None else 0 if segment.index == root else None
        is_reader = segment.index != root
        if size * dtype.itemsize <= self.record_bytes:
            senders = slice(0, rows) if root is None else slice(root, root + 1)
            slots = [each[senders] for each in segment.slots(dtype, size)]

            def one_shot(fingerprint: int, x: Array, out: Array) -> bool:
                shared = slots[segment.parity]
                if own_row is not None:
                    shared[own_row] = x.ravel()
                if not segment.barrier(fingerprint):
                    return False
                if is_reader or x is not out:
                    out.reshape(rows, size)[...] = shared
                return True

            return one_shot

        has_cores = not segment.is_oversubscribed
        window = tuning.part_bytes(size * dtype.itemsize * rows, rows, has_cores) // rows
        if has_cores and root is not None:  # it fills one window as the others empty the last
            window = tuning.PIPELINE_BYTES
        window = min(size, window // dtype.itemsize)
        blocks = [
            block[: rows * window * dtype.itemsize].view(dtype).reshape(rows, window)
            for block in segment.blocks
        ]

        def chunked(fingerprint: int, x: Array, out: Array) -> bool:
            rooms, flat = out.reshape(rows, size), x.ravel()
            for start in range(0, size, window):
                cut = slice(start, start + window)
                shared = blocks[self._last ^ 1][:, : size - start]
                if own_row is not None:
                    shared[own_row] = flat[cut]
                if start:
                    segment.synchronize()
                elif not segment.barrier(fingerprint):  # the first window rides along
                    return False
                self._last ^= 1
                if is_reader or x is not out:
                    rooms[:, cut] = shared
            return True

        return chunked

    def all_to_all(self, move: Move) -> None:
        """Each sender passes its sends, one after another, through its window of a block."""
        segment = self._segment
        senders = [member for member, length in enumerate(move.lengths) if length]
        window = tuning.BLOCK_BYTES // len(senders) // LINE * LINE
        starts = {member: window * at for at, member in enumerate(senders)}
        for passed in range(0, max(move.lengths), window):
            self._last ^= 1
            block, offset = segment.blocks[self._last], 0
            for _, data in move.sends:
                low, high = max(offset, passed), min(offset + data.size, passed + window)
                if low < high:
                    at = starts[segment.index] - passed
                    block[at + low : at + high] = data[low - offset : high - offset]
                offset += data.size
            segment.synchronize()
            for source, offset, into in move.reads:
                low, high = max(offset, passed), min(offset + into.size, passed + window)
                if low < high:
                    at = starts[source] - passed
                    into[low - offset : high - offset] = block[at + low : at + high]

    all_gather = all_to_all
