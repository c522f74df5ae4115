"""all_gather: every member gets every member's value."""

from typing import Any

from rolemaker.collectives import equal_arrays, movement
from rolemaker.collectives.announcements import EVERYONE
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: Any, x: Any, out: Any) -> Bound:
    may_copy = out is not None and hint is None and comm.backend.prepare_copy
    if may_copy and (bound := equal_arrays.bind(comm, "all_gather", None, x, out)):
        return bound
    return movement.bind_one(comm, "all_gather", None, EVERYONE, x, out)
