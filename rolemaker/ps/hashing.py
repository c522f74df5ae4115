"""Vectorised hashing of ids: to a server, to a slot, and to random numbers."""

import numpy as np

from rolemaker.collectives.buffers import Array

_U = np.uint64


def mix(numbers: Array) -> Array:
    """SplitMix64's finaliser: each bit of a 64-bit number affects every bit of the result."""
    mixed = numbers.view(_U) + _U(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> _U(shift)
        mixed *= _U(factor)
    mixed ^= mixed >> _U(31)
    return mixed


def owners(ids: Array, servers: int) -> Array:
    """Each id's server, from the hash's high bits. ``RowIndex`` uses the low bits."""
    return ((mix(ids) >> _U(32)) * _U(servers) >> _U(32)).astype(np.uint16)


def uniform(ids: Array, width: int, seed: int) -> Array:
    """Numbers between 0 and 1 that depend only on the seed, the id and the column."""
    rows = mix(mix(ids) ^ _U(seed % 2**64))
    bits = mix(rows[:, None] + np.arange(width, dtype=_U))
    numbers: Array = ((bits >> _U(12)) + 0.5) * 2.0**-52
    return numbers
