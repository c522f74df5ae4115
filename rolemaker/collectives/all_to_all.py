"""all_to_all: every member scatters."""

from typing import Any

from rolemaker.collectives import movement
from rolemaker.collectives.communicator import Bound, Communicator


def bind(comm: Communicator, hint: None, x: Any, out: Any) -> Bound:
    return movement.bind_each(comm, "all_to_all", None, x, out)
