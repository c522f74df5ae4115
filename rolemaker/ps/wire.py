"""Floats of 16 bits in transit, for a table that has ``wire=``."""

import numpy as np

from rolemaker._util.compiled import core
from rolemaker.collectives.buffers import Array, from_bfloat16_bits, to_bfloat16_bits
from rolemaker.ps.memory import Pool

KERNEL_NAMES = {"float16": "f2", "bfloat16": "h2"}
BITS = np.dtype(np.uint16)

_FLOAT32 = np.dtype(np.float32)


def narrowed(values: Array, wire: str, pool: Pool, into: Array | None = None) -> Array:
    """The values rounded to ``wire``, as bits.

    A float64 goes through float32 first, as in torch.
    """
    bits = pool.shareable(values.shape, BITS) if into is None else into
    with np.errstate(over="ignore"):
        values = np.require(values, _FLOAT32, ["C", "A"])
        if core:
            core.cast(bits, values, core.KERNELS[f"f4 {KERNEL_NAMES[wire]}"])
        elif wire == "float16":
            bits.view(np.float16)[...] = values
        else:
            bits[...] = to_bfloat16_bits(values)
    return bits


def widened(bits: Array, wire: str, dtype: np.dtype, pool: Pool) -> Array:
    values = pool.empty(bits.shape, _FLOAT32)
    if core:
        core.cast(values, bits, core.KERNELS[f"{KERNEL_NAMES[wire]} f4"])
    elif wire == "float16":
        values[...] = bits.view(np.float16)
    else:
        values[...] = from_bfloat16_bits(bits)
    return values.astype(dtype, copy=False)


def has_overflowed(values: Array, bits: Array, wire: str) -> bool:
    """Whether ``narrowed`` made a finite value infinite."""
    infinity = 0x7C00 if wire == "float16" else 0x7F80
    # A quick test: the int16 maximum is the largest positive float, and the uint16 maximum the most
    # negative one.
    if bits.view(np.int16).max(initial=0) < infinity and bits.max(initial=0) < 0x8000 + infinity:
        return False
    return bool(np.isfinite(values[bits & 0x7FFF == infinity]).any())
