"""The parts of a reduction that are the same on every backend."""

import numpy as np

from rolemaker.backends.base import Array, Backend, ReduceKernel, Rule, Shares


def own_start(shares: Shares, member: int) -> int:
    """The flat index at which a member's share starts."""
    return next((share.start for share in shares or () if share.member == member), 0)


def deliver(rule: Rule, totals: Array, recvbuf: Array, divisor: float, start: int = 0) -> None:
    """Store the totals in ``recvbuf``, dividing them for a mean.

    If ``recvbuf`` is smaller, it gets those from flat index ``start`` on.
    """
    if totals.shape != recvbuf.shape:
        totals = totals.reshape(-1)[start : start + recvbuf.size].reshape(recvbuf.shape)
    if rule.op == "mean":
        np.divide(totals, divisor, out=recvbuf, casting="unsafe")
    else:
        recvbuf[...] = totals


def deliver_overlap(
    rule: Rule, totals: Array, offset: int, result: Array, start: int, divisor: float
) -> None:
    """``deliver`` the totals that fall within ``result``.

    In the whole flat result, ``totals`` begins at ``offset`` and ``result`` at ``start``.
    """
    low, high = max(offset, start), min(offset + totals.size, start + result.size)
    if low < high:
        part = totals[low - offset : high - offset]
        deliver(rule, part, result[low - start : high - start], divisor)


def is_plain(array: Array) -> bool:
    """Whether it is contiguous, aligned, and in the machine's byte order."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def plain(array: Array) -> Array:
    return array if is_plain(array) else array.astype(array.dtype.newbyteorder("="), order="C")


def can_fill_piecewise(x: Array, recvbuf: Array) -> bool:
    """Whether filling ``recvbuf`` piece by piece only replaces input that has been read."""
    return is_plain(recvbuf) and (
        recvbuf is x
        or not np.may_share_memory(recvbuf, x)
        or recvbuf.__array_interface__ == x.__array_interface__
    )


def piecewise_target(x: Array, recvbuf: Array) -> Array:
    """``recvbuf`` if it can be filled piece by piece, or else a temporary array like it."""
    if can_fill_piecewise(x, recvbuf):
        return recvbuf
    return np.empty(recvbuf.shape, recvbuf.dtype.newbyteorder("="))


def in_records(
    backend: Backend, rule: Rule, shape: tuple[int, ...], start: int, terms: int | None = None
) -> ReduceKernel:
    """A kernel for small arrays, which travel in the check-in's records.

    Each member that keeps a result combines them all, or for a scan the first ``terms``.
    """
    dtype, combine = rule.work, rule.combine
    is_final = rule.op != "mean" and dtype == rule.result

    def kernel(fingerprint: int, x: Array, recvbuf: Array, divisor: float) -> bool:
        records = backend.check_in(
            fingerprint, (x if x.dtype is dtype else x.astype(dtype)).tobytes()
        )
        if records is None:
            return False
        if terms is not None:
            records = records[:terms]
        if recvbuf.size and records:
            stack: Array = np.ndarray((len(records), *shape), dtype, b"".join(records))
            if len(records) != 2:
                deliver(rule, combine.reduce(stack, 0, dtype), recvbuf, divisor, start)
            elif is_final and recvbuf.shape == shape and recvbuf.dtype is dtype:
                combine(stack[0], stack[1], out=recvbuf)
            else:  # a ufunc's reduce costs three times as much to start
                deliver(rule, combine(stack[0], stack[1]), recvbuf, divisor, start)
        return True

    return kernel
