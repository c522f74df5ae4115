"""all_gather, broadcast, gather, scatter and all_to_all: values that move unchanged."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives import payload, tuning
from rolemaker.collectives.copier import Copier
from rolemaker.collectives.payload import BFLOAT16, Array, Spec, Unusable, check_rank
from rolemaker.collectives.rounds import Retry, Rounds, Signature, signature
from rolemaker.collectives.transport import Route
from rolemaker.control.mailbox import Bytes
from rolemaker.control.state import Wait
from rolemaker.errors import MismatchError

Piece = tuple[int | None, Spec, Bytes]  # its destination (None: everyone), spec and bytes
Received = tuple[int, Spec, Array | bytes]  # and its source
# What a member announces: the spec its ``out`` needs, and each piece with its bytes or their count.
Manifest = tuple[Spec | None, list[tuple[int | None, Spec, bytes | int]]]


_ALL_GATHER = signature("all_gather")
_BARE = b"\2"  # flags a record that is a small object's pickle, in place of a manifest
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, tuple, list, dict))


def all_gather(rounds: Rounds, timeout: float | None, x: Any, out: Any) -> Any:
    if out is not None and _copy_by_short_cut(rounds, timeout, x, None, out):
        return out
    is_plain = out is None and type(x) in _PLAIN
    try:
        pickled = payload.pickled(x) if is_plain else b""
        if not is_plain:
            spec, data = payload.pack(x if out is None else _as_array(x))
            target = None if out is None else _stacked_out(out, spec, rounds.size)
    except Exception as error:
        rounds.reject("all_gather", timeout, error)
    if is_plain:
        return _gather_pickled(rounds, timeout, pickled)
    pieces = [(None, spec, data)]
    if target is None:
        return _exchange(rounds, timeout, _ALL_GATHER, pieces)
    _exchange_into(rounds, timeout, _ALL_GATHER, pieces, spec, target, range(rounds.size))
    return out


def _gather_pickled(rounds: Rounds, timeout: float | None, pickled: bytes) -> list[Any]:
    try:
        with rounds.call("all_gather", timeout) as wait:
            if len(pickled) >= rounds.transport.slot_bytes:
                pieces = [(None, *payload.pack_pickled(pickled))]
                received = _carry(rounds, wait, _ALL_GATHER, pieces, None, _fresh_room)
                return _unpacked(rounds, wait, received)
            records = rounds.gather_pickles(wait, _ALL_GATHER, pickled, _BARE)
            try:
                values = [pickle.loads(record) for record in records if record[-1] == _BARE[0]]
            except Exception:
                values = []  # the general path names the sender
            if len(values) == rounds.size:
                return values
            return _unpacked(rounds, wait, _deliver(rounds, wait, records, (), _fresh_room))
    except Retry:
        return _gather_pickled(rounds, timeout, pickled)


def broadcast(rounds: Rounds, timeout: float | None, x: Any, root: int, out: Any) -> Any:
    if out is not None and type(root) is int and _copy_by_short_cut(rounds, timeout, x, root, out):
        return out
    try:
        agreed = _rooted(rounds, "broadcast", root)
        pieces: list[Piece] = []
        if rounds.rank == root:
            pieces = [(None, *payload.pack(x if out is None else _as_array(x)))]
        target, form = (None, "") if out is None else payload.writable(out)
    except Exception as error:
        rounds.reject("broadcast", timeout, error)
    if target is None:
        return _exchange(rounds, timeout, agreed, pieces)[0]
    _exchange_into(rounds, timeout, agreed, pieces, payload.spec_of(target, form), target, [root])
    return out


def _copy_by_short_cut(
    rounds: Rounds, timeout: float | None, x: Any, root: int | None, out: Any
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


def gather(rounds: Rounds, timeout: float | None, x: Any, root: int) -> list[Any] | None:
    try:
        agreed, pieces = _rooted(rounds, "gather", root), [(int(root), *payload.pack(x))]
    except Exception as error:
        rounds.reject("gather", timeout, error)
    return _exchange(rounds, timeout, agreed, pieces) or None


def scatter(rounds: Rounds, timeout: float | None, x: Any, root: int) -> Any:
    try:
        agreed = _rooted(rounds, "scatter", root)
        pieces = _one_for_each(x, rounds.size) if rounds.rank == root else []
    except Exception as error:
        rounds.reject("scatter", timeout, error)
    return _exchange(rounds, timeout, agreed, pieces)[0]


def all_to_all(rounds: Rounds, timeout: float | None, x: Any) -> list[Any]:
    try:
        pieces = _one_for_each(x, rounds.size)
    except Exception as error:
        rounds.reject("all_to_all", timeout, error)
    return _exchange(rounds, timeout, signature("all_to_all"), pieces)


def _rooted(rounds: Rounds, call: str, root: int) -> Signature:
    return signature(call, f"root {check_rank('root', root, rounds.size)}")


def _as_array(x: Any) -> Any:
    return x if payload.is_tensor(x) else np.asarray(x)


def _stacked_out(out: Any, spec: Spec, size: int) -> Array:
    target, form = payload.writable(out)
    fits = target.shape in _gathered_shapes(spec[2], size)
    if not fits or _layout(payload.spec_of(target, form))[:2] != _layout(spec)[:2]:
        raise Unusable(
            f"out is {payload.describe(payload.spec_of(target, form))}; it must hold {size} of "
            f"{payload.describe(spec)}, stacked or joined along the first axis"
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
    elif (isinstance(x, np.ndarray) or payload.is_tensor(x)) and x.ndim:
        values = [x[slice(*payload.share_bounds(len(x), size, at))] for at in range(size)]
    else:
        raise Unusable(f"a {type(x).__name__} with nothing to split; pass a list or an array")
    return [(dest, *payload.pack(value)) for dest, value in enumerate(values)]


def _layout(spec: Spec) -> tuple[object, ...]:
    """What must match for bytes to fit: arrays and tensors are alike."""
    return (spec[0] in (BFLOAT16, payload.OBJECT) and spec[0], *spec[1:])


def _exchange(
    rounds: Rounds, timeout: float | None, agreed: Signature, pieces: Sequence[Piece]
) -> list[Any]:
    """The values addressed to this member, in the order of their senders."""
    with contextlib.suppress(Retry), rounds.call(agreed.call, timeout) as wait:
        return _unpacked(rounds, wait, _carry(rounds, wait, agreed, pieces, None, _fresh_room))
    return _exchange(rounds, timeout, agreed, pieces)


def _fresh_room(source: int, spec: Spec) -> Array:
    return payload.allocate(spec)


def _unpacked(rounds: Rounds, wait: Wait, received: Sequence[Received]) -> list[Any]:
    values = []
    for source, spec, data in received:
        try:
            values.append(payload.unpack(spec, data))
        except Exception as error:
            sender = rounds.link.roster.name(rounds.channel.members[source])
            raise unreadable(wait, sender, error) from error
    return values


def unreadable(wait: Wait, sender: str, cause: Exception) -> MismatchError:
    return MismatchError(
        f"{wait.label}: the value from {sender} cannot be rebuilt here ({cause!r}). "
        "Send only objects whose classes every process can import."
    )


def _exchange_into(
    rounds: Rounds,
    timeout: float | None,
    agreed: Signature,
    pieces: Sequence[Piece],
    wanted: Spec,
    target: Array,
    sources: Sequence[int],
) -> None:
    """Fill ``target`` with one array of spec ``wanted`` from each of ``sources``."""
    with contextlib.suppress(Retry), rounds.call(agreed.call, timeout) as wait:
        # An MPI request that is given up would go on writing into the user's array.
        is_direct = rounds.transport.is_on_one_host and target.flags.c_contiguous
        whole = target if is_direct else np.empty(target.shape, target.dtype)
        rooms = dict(zip(sources, whole.reshape(len(sources), -1), strict=True))
        if pieces and np.may_share_memory(pieces[0][2], whole):
            dest, spec, data = pieces[0]
            if data.ctypes.data != rooms[rounds.rank].ctypes.data:
                pieces = [(dest, spec, data.copy())]  # others' values would land on it
        for source, _, got in _carry(rounds, wait, agreed, pieces, wanted, lambda s, _: rooms[s]):
            if isinstance(got, bytes):
                payload.as_bytes(rooms[source])[...] = np.frombuffer(got, np.uint8)
        if not is_direct:
            target[...] = whole
        return None
    return _exchange_into(rounds, timeout, agreed, pieces, wanted, target, sources)


def _carry(
    rounds: Rounds,
    wait: Wait,
    agreed: Signature,
    pieces: Sequence[Piece],
    wanted: Spec | None,
    room_for: Callable[[int, Spec], Array],
) -> list[Received]:
    """Announce the pieces, small ones with their bytes, then move the rest."""
    is_inline = sum(data.size for _, _, data in pieces) <= tuning.MANIFEST_BYTES
    listing = [(d, spec, data.tobytes() if is_inline else data.size) for d, spec, data in pieces]
    records = rounds.gather_pickles(wait, agreed, pickle.dumps((wanted, listing)))
    return _deliver(rounds, wait, records, pieces, room_for)


def _deliver(
    rounds: Rounds,
    wait: Wait,
    records: Sequence[bytes],
    pieces: Sequence[Piece],
    room_for: Callable[[int, Spec], Array],
) -> list[Received]:
    manifests: list[Manifest] = [
        (None, [(None, payload.pack_pickled(record)[0], record)])
        if record[-1:] == _BARE
        else pickle.loads(record)
        for record in records
    ]
    if any(needs for needs, _ in manifests):
        _check_outs(rounds, wait, manifests)
    rank = rounds.rank
    received: list[Received] = []
    routes = []
    for source, (_, announced) in enumerate(manifests):
        for at, (dest, spec, content) in enumerate(announced):
            is_mine = dest is None or dest == rank
            if isinstance(content, bytes):
                if is_mine:
                    received.append((source, spec, content))
                continue
            data = pieces[at][2] if source == rank else None
            if is_mine:
                room = room_for(source, spec)
                received.append((source, spec, room))
                if data is None:
                    data = payload.as_bytes(room)
                else:
                    payload.as_bytes(room)[...] = data
            if content and dest != source and rounds.size > 1:
                routes.append(Route(source, dest, content, data))
    if routes:
        rounds.transport.move(wait, routes)
    return received


def _check_outs(rounds: Rounds, wait: Wait, manifests: Sequence[Manifest]) -> None:
    specs = [needs for needs, _ in manifests if needs]
    specs += [spec for _, announced in manifests for _, spec, _ in announced]
    if len(set(map(_layout, specs))) == 1:
        return
    facts = []
    for needs, announced in manifests:
        parts = [f"sends {payload.describe(spec)}" for _, spec, _ in announced]
        parts += [f"has out for {payload.describe(needs)}"] if needs else []
        facts.append(", ".join(parts) or "fine")
    fix = "With out=, every array must have the dtype and shape that out has room for."
    raise rounds.mismatch(wait, facts, f"members disagree in {wait.call}", fix)
