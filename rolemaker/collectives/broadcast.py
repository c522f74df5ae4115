"""broadcast: every member gets the root's value."""

from typing import Any

from rolemaker.collectives import movement
from rolemaker.collectives.announcements import EVERYONE
from rolemaker.collectives.buffers import check_rank
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: Any, x: Any, out: Any, root: int) -> Bound:
    root = check_rank("root", root, comm.size)
    if root == comm.rank:
        return movement.bind_one(comm, "broadcast", root, EVERYONE, x, out)
    return movement.bind_none(comm, "broadcast", root, out)
