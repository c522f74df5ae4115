"""all_gather, broadcast, gather, scatter and all_to_all: values that move unchanged."""

from typing import Any

import numpy as np

from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import Array, Spec, Unusable, check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.copier import Copier
from rolemaker.collectives.exchange import (
    Piece,
    byte_layout,
    exchange,
    exchange_into,
    gather_pickled,
)
from rolemaker.collectives.signatures import Retry, Signature, signature

_ALL_GATHER = signature("all_gather")
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, tuple, list, dict))


def all_gather(rounds: Communicator, timeout: float | None, x: Any, out: Any) -> Any:
    if out is not None and _copy_by_short_cut(rounds, timeout, x, None, out):
        return out
    is_plain = out is None and type(x) in _PLAIN
    try:
        pickled = buffers.pickled(x) if is_plain else b""
        if not is_plain:
            spec, data = buffers.pack(x if out is None else _array_or_tensor(x))
            target = None if out is None else _stacked_out(out, spec, rounds.size)
    except Exception as error:
        rounds.reject("all_gather", timeout, error)
    if is_plain:
        return gather_pickled(rounds, timeout, _ALL_GATHER, pickled)
    pieces = [(None, spec, data)]
    if target is None:
        return exchange(rounds, timeout, _ALL_GATHER, pieces)
    exchange_into(rounds, timeout, _ALL_GATHER, pieces, spec, target, range(rounds.size))
    return out


def broadcast(rounds: Communicator, timeout: float | None, x: Any, root: int, out: Any) -> Any:
    if out is not None and type(root) is int and _copy_by_short_cut(rounds, timeout, x, root, out):
        return out
    try:
        agreed = _rooted(rounds, "broadcast", root)
        pieces: list[Piece] = []
        if rounds.rank == root:
            pieces = [(None, *buffers.pack(x if out is None else _array_or_tensor(x)))]
        target, form = (None, "") if out is None else buffers.writable(out)
    except Exception as error:
        rounds.reject("broadcast", timeout, error)
    if target is None:
        return exchange(rounds, timeout, agreed, pieces)[0]
    exchange_into(rounds, timeout, agreed, pieces, buffers.spec_of(target, form), target, [root])
    return out


def _copy_by_short_cut(
    rounds: Communicator, timeout: float | None, x: Any, root: int | None, out: Any
) -> bool:
    """Use a Copier if this member can. False if it, or any other, needs the general path."""
    like = x if root is None or root == rounds.rank else out
    if not (type(out) is type(like) is np.ndarray and out.flags.carray and rounds.is_open):
        return False
    if like is not out and np.may_share_memory(like, out):
        return False
    key = (root, like.dtype, like.shape, out.dtype, out.shape)
    copier = rounds.remembered.get(key)
    if copier is None:
        shapes = [like.shape] if root is not None else _gathered_shapes(like.shape, rounds.size)
        is_fit = out.shape in shapes and out.dtype == like.dtype and like.dtype.kind in "biufc"
        if not (is_fit and rounds.transport.is_on_one_host and 0 <= (root or 0) < rounds.size):
            return False
        general = _ALL_GATHER if root is None else _rooted(rounds, "broadcast", root)
        agreed = signature(general.call, " ".join([*general.parts, f"{like.dtype} {like.shape}"]))
        copier = Copier(rounds, agreed._replace(general=general.digest), like, root)
        rounds.remember(key, copier)
    try:
        with rounds.call("all_gather" if root is None else "broadcast", timeout) as wait:
            copier.run(wait, like, out)
    except Retry:
        return False
    return True


def _gathered_shapes(shape: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    """Stacked, or joined along the first axis."""
    return [(size, *shape), *([(size * shape[0], *shape[1:])] if shape else [])]


def gather(rounds: Communicator, timeout: float | None, x: Any, root: int) -> list[Any] | None:
    try:
        agreed, pieces = _rooted(rounds, "gather", root), [(int(root), *buffers.pack(x))]
    except Exception as error:
        rounds.reject("gather", timeout, error)
    return exchange(rounds, timeout, agreed, pieces) or None


def scatter(rounds: Communicator, timeout: float | None, x: Any, root: int) -> Any:
    try:
        agreed = _rooted(rounds, "scatter", root)
        pieces = _one_for_each(x, rounds.size) if rounds.rank == root else []
    except Exception as error:
        rounds.reject("scatter", timeout, error)
    return exchange(rounds, timeout, agreed, pieces)[0]


def all_to_all(rounds: Communicator, timeout: float | None, x: Any) -> list[Any]:
    try:
        pieces = _one_for_each(x, rounds.size)
    except Exception as error:
        rounds.reject("all_to_all", timeout, error)
    return exchange(rounds, timeout, signature("all_to_all"), pieces)


def _rooted(rounds: Communicator, call: str, root: int) -> Signature:
    return signature(call, f"root {check_rank('root', root, rounds.size)}")


def _array_or_tensor(x: Any) -> Any:
    return x if buffers.is_tensor(x) else buffers.view(x)[0]


def _stacked_out(out: Any, spec: Spec, size: int) -> Array:
    target, form = buffers.writable(out)
    fits = target.shape in _gathered_shapes(spec[2], size)
    if not fits or byte_layout(buffers.spec_of(target, form))[:2] != byte_layout(spec)[:2]:
        raise Unusable(
            f"out is {buffers.describe(buffers.spec_of(target, form))}; it must hold {size} of "
            f"{buffers.describe(spec)}, stacked or joined along the first axis"
        )
    return target


def _one_for_each(x: Any, size: int) -> list[Piece]:
    if isinstance(x, list | tuple):
        if len(x) != size:
            raise Unusable(
                f"a list of {len(x)} items; pass one for each of the {size} members, or an array "
                "to have it split"
            )
        values = x
    elif (isinstance(x, np.ndarray) or buffers.is_tensor(x)) and x.ndim:
        values = [x[slice(*buffers.share_bounds(len(x), size, at))] for at in range(size)]
    else:
        raise Unusable(f"a {type(x).__name__} with nothing to split; pass a list or an array")
    return [(dest, *buffers.pack(value)) for dest, value in enumerate(values)]
