"""gather: the root gets every member's value. The others' ``out`` is ignored."""

from typing import Any

from rolemaker.collectives import movement
from rolemaker.collectives.buffers import check_rank
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: None, x: Any, out: Any, root: int) -> Bound:
    root = check_rank("root", root, comm.size)
    return movement.bind_one(comm, "gather", root, root, x, out if root == comm.rank else None)
