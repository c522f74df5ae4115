"""What a member announces at check-in about the values that it sends.

A record is a head, then a table, then the values' bytes if they are small. The table has one cell
for each destination, or a single cell if all get the same value. So a member reads one cell from
each sender, whatever the group's size. A table that does not fit the record is sent cell by cell.
"""

import functools
import pickle
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import OBJECT, SMALL_OBJECT, Spec

EVERYONE, EACH = -1, -2  # as destinations: one value for all, or one for each
UNEQUAL = -1  # as a layout
UNIT_BITS = 4  # a record's first byte is the length of its head and table, in units of 16 bytes
ROOM_FOR_SMALL_OBJECT = 128  # the bytes that a small object's head and table take

_HEAD = struct.Struct("<B??iqqqqIqq")
_LONGEST = 255 << UNIT_BITS


class Head(NamedTuple):
    units: int
    has_table: bool
    has_bytes: bool
    dest: int  # a member, EVERYONE or EACH
    wanted: int  # the ``buffers.layout`` of the member's ``out``, or 0
    offered: int  # the layout of all its values; UNEQUAL if they differ, or 0 if it sends none
    total: int  # bytes that follow the check-in
    longest: int  # bytes of the longest value that follows the check-in
    width: int  # of a cell
    place: int  # where its values lie one after another, if in an array of ``Group.empty``, or 0
    own_bytes: int  # bytes of its values that are not in ``total``


@dataclass(slots=True)
class Piece:
    """One value that is addressed to this member."""

    source: int
    spec: Spec
    cut: slice  # of the source's record, or else of its sends
    is_in_record: bool
    load: Callable[[Any], Any]  # makes the value from its bytes


class Announcement:
    """What this member announces: the start of its record, and the sends that follow."""

    def __init__(
        self,
        rank: int,
        dest: int,
        specs: Sequence[Spec],
        wanted: Spec | None,
        place: int,
        record_bytes: int,
    ) -> None:
        self.lengths = lengths = list(map(buffers.nbytes, specs))
        self.cells = _cells(specs, lengths)
        size = _padded(_HEAD.size + sum(map(len, self.cells)))
        self.has_bytes = not place and size <= _LONGEST and size + sum(lengths) <= record_bytes
        dests = range(len(specs)) if dest == EACH else [dest] * len(specs)
        self.sends = (
            [] if self.has_bytes else [(at, to) for at, to in enumerate(dests) if to != rank]
        )
        moved = [0] * len(specs)
        for at, _ in self.sends:
            moved[at] = lengths[at]
        if not self.has_bytes:
            self.cells = _cells(specs, moved)
        table = b"".join(self.cells)
        has_table = _padded(_HEAD.size + len(table)) <= min(record_bytes, _LONGEST)
        table = table if has_table else b""
        size = _padded(_HEAD.size + len(table))
        layouts = {buffers.layout(spec) for spec in set(specs)} or {0}
        head = Head(
            size >> UNIT_BITS,
            has_table,
            self.has_bytes,
            dest,
            buffers.layout(wanted) if wanted else 0,
            layouts.pop() if len(layouts) == 1 else UNEQUAL,
            sum(moved),
            max(moved, default=0),
            len(self.cells[0]) if specs else 0,
            place,
            sum(lengths) - sum(moved),
        )
        self.start = (_HEAD.pack(*head) + table).ljust(size, b"\0")  # the record's head and table


class Plan:
    """What one member is to receive, worked out from every member's head and table."""

    def __init__(self, rank: int, starts: Sequence[bytes]) -> None:
        self.heads = heads = [Head(*_HEAD.unpack_from(start)) for start in starts]
        self.lengths = [head.total for head in heads]
        self.longest = max(head.longest for head in heads)
        self.untabled = [source for source, head in enumerate(heads) if not head.has_table]
        self.is_all_in_records = all(head.has_bytes for head in heads)
        self.is_all_shared = all(head.place for head in heads if head.total)
        self.all_have_out = all(head.wanted for head in heads)
        layouts = {layout for head in heads for layout in (head.wanted, head.offered) if layout}
        self.may_not_fit = len(layouts) > 1 and any(head.wanted for head in heads)
        self._rank, self.starts = rank, starts
        self.pieces = [] if self.untabled else self.read({})

    def read(self, cells: dict[int, bytes]) -> list[Piece]:
        """The pieces for this member. ``cells`` has the cells that did not fit the records."""
        pieces = []
        for source, head in enumerate(self.heads):
            if head.offered and head.dest in (EVERYONE, EACH, self._rank):
                at = _HEAD.size + head.width * self._rank * (head.dest == EACH)
                cell = cells.get(source) or self.starts[source][at : at + head.width]
                (form, dtype, shape), offset = pickle.loads(cell)
                spec = (form, np.dtype(dtype), shape)
                start = offset + (head.units << UNIT_BITS) * head.has_bytes
                is_to_the_end = (form, dtype, shape) == SMALL_OBJECT
                cut = slice(start, None if is_to_the_end else start + buffers.nbytes(spec))
                load = pickle.loads if form == OBJECT else functools.partial(buffers.unpack, spec)
                pieces.append(Piece(source, spec, cut, head.has_bytes, load))
        return pieces


def _cells(specs: Sequence[Spec], lengths: Sequence[int]) -> list[bytes]:
    cells, offset = [], 0
    for spec, length in zip(specs, lengths, strict=True):
        cells.append(pickle.dumps((buffers.portable(spec), offset), pickle.HIGHEST_PROTOCOL))
        offset += length
    width = max(map(len, cells), default=0)
    return [cell.ljust(width) for cell in cells]


def _padded(size: int) -> int:
    return -(-size >> UNIT_BITS) << UNIT_BITS
