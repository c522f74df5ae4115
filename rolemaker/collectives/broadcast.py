"""broadcast: every member gets the root's value."""

from typing import Any

from rolemaker.collectives import equal_arrays, movement
from rolemaker.collectives.announcements import EVERYONE
from rolemaker.collectives.buffers import check_rank
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: Any, x: Any, root: int, out: Any) -> Bound:
    root = check_rank("root", root, comm.size)
    x = x if root == comm.rank else out
    may_copy = out is not None and hint is None and comm.backend.prepare_copy
    if may_copy and (bound := equal_arrays.bind(comm, "broadcast", root, x, out)):
        return bound
    if root == comm.rank:
        return movement.bind_one(comm, "broadcast", root, EVERYONE, x, out)
    return movement.bind_none(comm, "broadcast", root, out)
