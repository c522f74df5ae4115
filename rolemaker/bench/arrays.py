"""The arrays that a case's calls work on."""

from typing import Any, NamedTuple

import numpy as np

from rolemaker.bench.options import Options
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.group import Group


class Buffer(NamedTuple):
    """One argument of a call, as each side gets it."""

    ours: Any  # an array or a tensor
    values: Array  # the same memory
    raw: Array  # always an ordinary array: the same memory again, unless ours is shared

    def head(self, length: int) -> "Buffer":
        return Buffer(*(each[:length] for each in self))


def allocate(group: Group, length: int, options: Options) -> Buffer:
    """A collective. Pages are first touched by whoever fills them."""
    raw = np.empty(length, options.dtype)
    if options.arrays == "shared":
        shared = group.empty(length, raw.dtype)
        return Buffer(shared, shared, raw)
    if options.arrays == "torch":
        import torch

        return Buffer(torch.from_numpy(raw), raw, raw)
    return Buffer(raw, raw, raw)
