"""The arrays that a case's calls work on."""

from typing import Any, NamedTuple

import numpy as np

from rolemaker.bench.options import Options
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.group import Group


class Buffer(NamedTuple):
    """One argument of a call, in the forms that rolemaker and raw mpi4py are given."""

    ours: Any  # the array or tensor that rolemaker gets
    values: Array  # the memory of ``ours`` as a NumPy array, to fill and check it
    raw: Array  # for mpi4py: the memory of ``ours``, or a private array if that is shared

    def head(self, length: int) -> "Buffer":
        return Buffer(*(each[:length] for each in self))


def allocate(group: Group, length: int, options: Options) -> Buffer:
    """Allocate one argument, without touching its pages. Every member must call this."""
    raw = np.empty(length, options.dtype)
    if options.arrays == "shared":
        shared = group.empty(length, raw.dtype)
        return Buffer(shared, shared, raw)
    if options.arrays == "torch":
        import torch

        return Buffer(torch.from_numpy(raw), raw, raw)
    return Buffer(raw, raw, raw)
