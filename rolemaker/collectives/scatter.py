"""scatter: each member gets its part of the root's list or array."""

from typing import Any

from rolemaker.collectives import movement
from rolemaker.collectives.buffers import check_rank
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: None, x: Any, out: Any, root: int) -> Bound:
    root = check_rank("root", root, comm.size)
    if root == comm.rank:
        return movement.bind_each(comm, "scatter", root, x, out)
    return movement.bind_none(comm, "scatter", root, out)
