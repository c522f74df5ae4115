"""Dividing things up: a group by colour, and a sequence among members."""

import pickle
from collections import deque
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

from rolemaker.collectives import buffers
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.signatures import signature
from rolemaker.errors import ConfigError


def same_color(rounds: Communicator, timeout: float | None, color: Hashable, key: Any) -> list[int]:
    """The ranks that chose this member's colour, in their new order. A collective."""
    try:
        key = rounds.rank if key is None else key
        if not isinstance(key, Real) or key != key:
            raise buffers.Unusable(f"the key {key!r}; pass a number")
        if pickle.loads(pickle.dumps(color)) not in {color}:
            raise buffers.Unusable(f"the colour {color!r}, which equals no copy of itself")
    except Exception as error:
        rounds.reject("split", timeout, error)
    with rounds.call("split", timeout) as wait:
        choices = rounds.gather_objects(wait, signature("split"), (color, key))
    if color is None:
        return []
    ranks = [rank for rank, (theirs, _) in enumerate(choices) if theirs in {color}]
    return sorted(ranks, key=lambda rank: choices[rank][1])


def shard(items: Any, remainder: str, size: int, rank: int) -> Any:
    if not (isinstance(items, Sequence) or hasattr(items, "shape")):
        raise ConfigError(
            f"shard cannot slice the type {type(items).__name__}. Pass a list or an array in an "
            "order that all members share; for a dataset, shard range(len(dataset))."
        )
    length = len(items)
    totals = {"spread": length, "drop": length - length % size, "pad": length + -length % size}
    if remainder not in totals:
        raise ConfigError(f"remainder is {remainder!r}. Use 'spread', 'drop' or 'pad'.")
    start, stop = buffers.share_bounds(totals[remainder], size, rank)
    items = list(items) if isinstance(items, deque) else getattr(items, "iloc", items)  # pandas
    if stop <= length:
        return items[start:stop]
    indexes = [index % length for index in range(start, stop)]
    if not isinstance(items, Sequence):
        return items[indexes]
    if isinstance(items, str | bytes | tuple):
        return (items * -(-stop // length))[start:stop]
    return [items[index] for index in indexes]
