"""What a Communicator asks of a backend."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rolemaker.health.work import GroupState, Work
from rolemaker.runtime.context import Context
from rolemaker.transport.wire import Bytes

Array = np.ndarray[Any, Any]

# NumPy has no bfloat16, so this dtype marks an array of its bits.
BFLOAT16_DTYPE = np.dtype([("bfloat16", np.uint16)])


class Member(NamedTuple):
    """This process in one group, as its backend needs it."""

    context: Context
    group: GroupState
    work: Callable[[], Work]  # returns the Work of the current call


class Rule(NamedTuple):
    """How arrays of one dtype are reduced."""

    op: str
    combine: np.ufunc
    work: np.dtype  # in which the arithmetic is done
    result: np.dtype
    text: str


class Share(NamedTuple):
    """The part of a reduction's flat result that one member keeps."""

    member: int
    start: int
    stop: int


Shares = Sequence[Share] | None  # None: every member keeps all of it

ReduceKernel = Callable[[int, Array, Array, float], bool]
"""Takes the fingerprint, the input, an array for what this member keeps, and a mean's divisor.

The kernel checks in, and returns False if the fingerprints differ. The arrays may overlap, or be
strided.
"""


class Read(NamedTuple):
    """Bytes to receive from ``source``. ``offset`` counts through its sends, laid end to end."""

    source: int
    offset: int
    into: Bytes


class Move(NamedTuple):
    """Bytes that move unchanged, after the members have checked in."""

    lengths: Sequence[int]  # by member, the total bytes that it sends
    longest: int  # the bytes of the longest single send
    sends: Sequence[tuple[int, Bytes]]  # with the destination, which an all-gather ignores
    reads: Sequence[Read]
    is_lent: bool = False  # the reads go to the caller's own array
    # One buffer for all members' sends, in order; given on all members or on none.
    whole: Bytes | None = None


class Backend(Protocol):
    name: str
    record_bytes: int  # the most bytes that a member can send with a check-in

    def barrier(self, fingerprint: int, /) -> bool:
        """Wait for every member. True if all show the same fingerprint."""

    def check_in(self, fingerprint: int, record: bytes, /) -> list[bytes] | None:
        """As ``barrier``, but it gives every member's record, or None if fingerprints differ."""

    def prepare_reduction(self, rule: Rule, shape: tuple[int, ...], shares: Shares) -> ReduceKernel:
        """Equal inputs give equal bits, on every member and every time."""

    def prepare_scan(self, rule: Rule, shape: tuple[int, ...], is_exclusive: bool) -> ReduceKernel:
        """After an exclusive scan, the caller must fill the first member's result itself."""

    def all_gather(self, move: Move) -> None:
        """Each member has at most one send, which all the others read."""

    def all_to_all(self, move: Move) -> None:
        """Each member has at most one send for each of the others."""

    def close(self) -> None:
        """Free the backend's resources, without waiting for other members."""


def share_bounds(length: int, parts: int, index: int) -> tuple[int, int]:
    """Where share ``index`` starts and stops, as ``np.array_split`` cuts."""
    each, extra = divmod(length, parts)
    start = index * each + min(index, extra)
    return start, start + each + (index < extra)


def as_bytes(array: Array) -> Bytes:
    """The bytes of an array in C order: its own memory where that is contiguous."""
    return array.ravel().view(np.uint8)


def to_bfloat16_bits(values: Array) -> Array:
    """The bits of each value rounded to bfloat16: to the nearest, with ties to even."""
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = np.where(values != values, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded.astype(np.uint16)


def from_bfloat16_bits(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)
