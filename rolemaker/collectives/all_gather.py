"""all_gather: every member gets every member's value."""

from typing import Any

from rolemaker.collectives import movement
from rolemaker.collectives.announcements import EVERYONE
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: Any, x: Any, out: Any) -> Bound:
    return movement.bind_one(comm, "all_gather", None, EVERYONE, x, out)
