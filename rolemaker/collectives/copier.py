"""all_gather and broadcast on one host when every member has an ``out``.

All then know the one dtype and shape, so nothing is announced, and the views are made once.
"""

import math

from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.signatures import Signature
from rolemaker.health.state import Work


class Copier:
    """``root`` is None for an all-gather. ``like`` has the dtype and shape that each one sends."""

    def __init__(
        self, rounds: Communicator, agreed: Signature, like: Array, root: int | None
    ) -> None:
        self._rounds, self._agreed, self._host = rounds, agreed, rounds.transport.host
        self._size = size = math.prod(like.shape)
        self._rows = rows = rounds.size if root is None else 1
        self._own_row = rounds.rank if root is None else 0 if rounds.rank == root else None
        self._is_reader = rounds.rank != root
        self._fits_slot = like.nbytes <= rounds.transport.slot_bytes
        if self._fits_slot:
            senders = slice(0, rows) if root is None else slice(root, root + 1)
            self._sides = [slots[senders] for slots in self._host.slots(like.dtype, size)]
        else:
            has_cores = not self._host.is_crowded
            window = tuning.part_bytes(like.nbytes * rows, rows, has_cores) // rows
            if has_cores and root is not None:  # it fills one window as the others empty the last
                window = tuning.PIPELINE_BYTES
            self._window = min(size, window // like.itemsize)
            blocks = self._host.blocks(like.dtype, rows * self._window)
            self._sides = [block.whole.reshape(rows, -1) for block in blocks]

    def run(self, wait: Work, x: Array, out: Array) -> None:
        """``out`` is contiguous, and ``x`` is either apart from it or this member's part of it."""
        host, own = self._host, self._own_row
        rooms, flat = out.reshape(self._rows, self._size), x.ravel() if own is not None else x
        if self._fits_slot:
            shared = self._sides[host.side]
            if own is not None:
                shared[own] = flat
            if not host.sign(wait, self._agreed.digest):
                self._rounds.disagree(wait, self._agreed)
            if self._is_reader or x is not out:
                rooms[...] = shared
            return
        for start in range(0, self._size, self._window):
            cut = slice(start, start + self._window)
            shared = self._sides[host.turn ^ 1][:, : self._size - start]
            if own is not None:
                shared[own] = flat[cut]
            if start:
                host.meet(wait)
            elif not host.sign(wait, self._agreed.digest):  # the first window rides along
                self._rounds.disagree(wait, self._agreed)
            host.turn ^= 1
            if self._is_reader or x is not out:
                rooms[:, cut] = shared
