"""Dividing a sequence among the members of a group."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from rolemaker.collectives import buffers
from rolemaker.errors import ConfigError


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
