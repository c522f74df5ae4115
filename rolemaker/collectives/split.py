"""split: the members that choose one colour find each other."""

import pickle
from collections.abc import Hashable
from numbers import Real
from typing import Any

from rolemaker.collectives.buffers import Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.signatures import signature

_SIGNATURE = signature("split")


def bind(comm: Communicator, hint: None, color: Hashable, key: Any) -> Bound:
    key = comm.rank if key is None else key
    if not isinstance(key, Real) or key != key:
        raise Unusable(f"the key {key!r}; pass a number")
    if pickle.loads(pickle.dumps(color)) not in {color}:
        raise Unusable(f"the colour {color!r}, which equals no copy of itself")
    return _run, (comm, color, key)


def _run(comm: Communicator, color: Hashable, key: Any) -> list[int]:
    """The ranks that chose this member's colour, in their new order."""
    choices = comm.gather_objects(_SIGNATURE, (color, key))
    comm.finish_communicating()
    if color is None:
        return []
    ranks = [rank for rank, (theirs, _) in enumerate(choices) if theirs in {color}]
    return sorted(ranks, key=lambda rank: choices[rank][1])
