"""An all_reduce_many whose op cannot work on packed arrays: minloc, maxloc, or a function."""

import functools
from collections.abc import Sequence
from typing import Any

from rolemaker.collectives import buffers, folding, functions, located, ops
from rolemaker.collectives.buffers import Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.operands import as_array
from rolemaker.collectives.signatures import NONE, Signature, agreed_order, of_entries
from rolemaker.errors import ConfigError, MismatchError

_CALL = "all_reduce_many"


def bind(
    comm: Communicator,
    names: Sequence[str] | None,
    values: Sequence[Any],
    outs: Sequence[Any] | None,
    op: str | ops.Function,
) -> Bound:
    """The bound call returns a list, in the order of ``values``."""
    if isinstance(op, str) and outs is not None:
        raise ConfigError(f"op={op!r} gives values and ranks, so it has no out=. Drop that.")
    texts, parts = [NONE] * len(values), dict[int, Any]()
    for at in agreed_order(names, len(values)):
        if (value := values[at]) is None:
            continue
        try:
            if isinstance(op, str):
                parts[at] = located.prepare(comm, None, value, op, _CALL, None)
                texts[at] = parts[at][0].signature.parts[0]
            else:
                value = as_array(value)[0] if isinstance(value, list | tuple) else value
                parts[at], texts[at] = folding.parcel(value), "a value"
            if outs and outs[at] is not None:
                buffers.writable(outs[at])
        except Unusable as error:
            raise Unusable(f"[{names[at] if names else at}] {error}") from None
    if isinstance(op, str):
        return _locate, (comm, of_entries(op, names, texts), parts, len(values))
    name, code = functions.describe(op)
    agreed = of_entries(f"the function {name}", names, texts)
    fold = folding.Fold(comm, agreed, functools.partial(_on_each, op), code, _CALL, None)
    own = folding.parcel(list(parts.values()))
    return _fold, (fold, own, list(parts), names, outs or [None] * len(values))


def _locate(comm: Communicator, agreed: Signature, parts: dict[int, Any], count: int) -> list[Any]:
    if not comm.backend.barrier(agreed.fingerprint):
        comm.disagree(agreed)
    results = [None] * count
    for at, (prepared, operand) in parts.items():
        results[at] = prepared.run(operand)
    return results


def _on_each(function: ops.Function, left: list[Any], right: list[Any]) -> list[Any]:
    pairs = zip(map(folding.opened, left), map(folding.opened, right), strict=True)
    return [folding.parcel(function(a, b)) for a, b in pairs]


def _fold(
    fold: folding.Fold,
    own: folding.Parcel,
    places: Sequence[int],
    names: Sequence[str] | None,
    outs: Sequence[Any],
) -> list[Any]:
    results = [None] * len(outs)
    for at, total in zip(places, map(folding.opened, fold.run(own)), strict=True):
        try:
            results[at] = total if outs[at] is None else folding.store(total, outs[at])
        except Unusable as error:
            label = fold.comm.work().label
            raise MismatchError(f"{label}: [{names[at] if names else at}] {error}.") from None
    return results
