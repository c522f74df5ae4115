"""Who tells whom, so that control traffic does not grow with the square of the job."""

import math
from collections.abc import Sequence

FANOUT = 16  # up to this many processes, each simply tells all the others

_GOLDEN = (math.sqrt(5) - 1) / 2


def is_small(size: int) -> bool:
    return size <= FANOUT


def neighbours(members: Sequence[int], rank: int) -> set[int]:
    """The members at distances 1, 2, 4... in both directions, or all others in a small group.

    If each passes news on once, it reaches all in log2(n) steps, even around silent members.
    """
    if is_small(len(members)):
        return set(members) - {rank}
    index, count = members.index(rank), len(members)
    distances = [1 << bit for bit in range((count - 1).bit_length())]
    return {members[(index + way * far) % count] for far in distances for way in (1, -1)}


def parent(rank: int) -> int:
    return (rank - 1) // FANOUT


def children(rank: int, size: int) -> range:
    return range(rank * FANOUT + 1, min(size, (rank + 1) * FANOUT + 1))


def turn(rank: int, size: int) -> float:
    """A delay from 0 to 1, for a task that only one of several processes needs to do.

    Few ranks get a short delay. So in any set of ranks about one acts well before the rest, which
    hear from it and hold back.
    """
    return math.log1p(rank * _GOLDEN % 1 * size) / math.log1p(size)
