"""Carrying values between members: each announces its pieces, and then the large ones move."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives import payload, tuning
from rolemaker.collectives.payload import BFLOAT16, Array, Spec
from rolemaker.collectives.rounds import Rounds
from rolemaker.collectives.signatures import Retry, Signature
from rolemaker.collectives.transport import Route
from rolemaker.control.mailbox import Bytes
from rolemaker.control.state import Wait
from rolemaker.errors import MismatchError

Piece = tuple[int | None, Spec, Bytes]  # its destination (None: everyone), spec and bytes
Received = tuple[int, Spec, Array | bytes]  # and its source
# What a member announces: the spec its ``out`` needs, and each piece with its bytes or their count.
Manifest = tuple[Spec | None, list[tuple[int | None, Spec, bytes | int]]]

_BARE = b"\2"  # flags a record that is a small object's pickle, in place of a manifest


def byte_layout(spec: Spec) -> tuple[object, ...]:
    """What must match for bytes to fit: arrays and tensors are alike."""
    return (spec[0] in (BFLOAT16, payload.OBJECT) and spec[0], *spec[1:])


def exchange(
    rounds: Rounds, timeout: float | None, agreed: Signature, pieces: Sequence[Piece]
) -> list[Any]:
    """The values addressed to this member, in the order of their senders."""
    with contextlib.suppress(Retry), rounds.call(agreed.call, timeout) as wait:
        return _unpacked(rounds, wait, _carry(rounds, wait, agreed, pieces, None, _fresh_room))
    return exchange(rounds, timeout, agreed, pieces)


def gather_pickled(
    rounds: Rounds, timeout: float | None, agreed: Signature, pickled: bytes
) -> list[Any]:
    """As ``exchange`` of one object for everyone, but with no manifest if it is small."""
    try:
        with rounds.call(agreed.call, timeout) as wait:
            if len(pickled) >= rounds.transport.slot_bytes:
                pieces = [(None, *payload.pack_pickled(pickled))]
                received = _carry(rounds, wait, agreed, pieces, None, _fresh_room)
                return _unpacked(rounds, wait, received)
            records = rounds.gather_pickles(wait, agreed, pickled, _BARE)
            try:
                values = [pickle.loads(record) for record in records if record[-1] == _BARE[0]]
            except Exception:
                values = []  # the general path names the sender
            if len(values) == rounds.size:
                return values
            return _unpacked(rounds, wait, _deliver(rounds, wait, records, (), _fresh_room))
    except Retry:
        return gather_pickled(rounds, timeout, agreed, pickled)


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


def exchange_into(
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
    return exchange_into(rounds, timeout, agreed, pieces, wanted, target, sources)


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
    if len(set(map(byte_layout, specs))) == 1:
        return
    facts = []
    for needs, announced in manifests:
        parts = [f"sends {payload.describe(spec)}" for _, spec, _ in announced]
        parts += [f"has out for {payload.describe(needs)}"] if needs else []
        facts.append(", ".join(parts) or "fine")
    fix = "With out=, every array must have the dtype and shape that out has room for."
    raise rounds.mismatch(wait, facts, f"members disagree in {wait.call}", fix)
