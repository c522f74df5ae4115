"""Carrying values between members: each announces its pieces, and then the large ones move."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives import buffers, tuning
from rolemaker.collectives.buffers import BFLOAT16, Array, Spec
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.signatures import Retry, Signature
from rolemaker.collectives.transport import Route
from rolemaker.errors import MismatchError
from rolemaker.health.state import Work
from rolemaker.transport.messenger import Bytes

Piece = tuple[int | None, Spec, Bytes]  # its destination (None: everyone), spec and bytes
Received = tuple[int, Spec, Array | bytes]  # and its source
# What a member announces: the spec its ``out`` needs, and each piece with its bytes or their count.
Manifest = tuple[Spec | None, list[tuple[int | None, Spec, bytes | int]]]

_BARE = b"\2"  # flags a record that is a small object's pickle, in place of a manifest


def byte_layout(spec: Spec) -> tuple[object, ...]:
    """What must match for bytes to fit: arrays and tensors are alike."""
    return (spec[0] in (BFLOAT16, buffers.OBJECT) and spec[0], *spec[1:])


def exchange(
    rounds: Communicator, timeout: float | None, agreed: Signature, pieces: Sequence[Piece]
) -> list[Any]:
    """The values addressed to this member, in the order of their senders."""
    with contextlib.suppress(Retry), rounds.call(agreed.call, timeout) as wait:
        return _unpacked(rounds, wait, _carry(rounds, wait, agreed, pieces, None, _fresh_room))
    return exchange(rounds, timeout, agreed, pieces)


def gather_pickled(
    rounds: Communicator, timeout: float | None, agreed: Signature, pickled: bytes
) -> list[Any]:
    """As ``exchange`` of one object for everyone, but with no manifest if it is small."""
    try:
        with rounds.call(agreed.call, timeout) as wait:
            if len(pickled) >= rounds.transport.slot_bytes:
                pieces = [(None, *buffers.pack_pickled(pickled))]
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
    return buffers.allocate(spec)


def _unpacked(rounds: Communicator, wait: Work, received: Sequence[Received]) -> list[Any]:
    values = []
    for source, spec, data in received:
        try:
            values.append(buffers.unpack(spec, data))
        except Exception as error:
            sender = rounds.context.roster.name(rounds.channel.members[source])
            raise unreadable(wait, sender, error) from error
    return values


def unreadable(wait: Work, sender: str, cause: Exception) -> MismatchError:
    return MismatchError(
        f"{wait.label}: the value from {sender} cannot be rebuilt here ({cause!r}). "
        "Send only objects whose classes every process can import."
    )


def exchange_into(
    rounds: Communicator,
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
                buffers.as_bytes(rooms[source])[...] = np.frombuffer(got, np.uint8)
        if not is_direct:
            target[...] = whole
        return None
    return exchange_into(rounds, timeout, agreed, pieces, wanted, target, sources)


def _carry(
    rounds: Communicator,
    wait: Work,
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
    rounds: Communicator,
    wait: Work,
    records: Sequence[bytes],
    pieces: Sequence[Piece],
    room_for: Callable[[int, Spec], Array],
) -> list[Received]:
    manifests: list[Manifest] = [
        (None, [(None, buffers.pack_pickled(record)[0], record)])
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
                    data = buffers.as_bytes(room)
                else:
                    buffers.as_bytes(room)[...] = data
            if content and dest != source and rounds.size > 1:
                routes.append(Route(source, dest, content, data))
    if routes:
        rounds.transport.move(wait, routes)
    return received


def _check_outs(rounds: Communicator, wait: Work, manifests: Sequence[Manifest]) -> None:
    specs = [needs for needs, _ in manifests if needs]
    specs += [spec for _, announced in manifests for _, spec, _ in announced]
    if len(set(map(byte_layout, specs))) == 1:
        return
    facts = []
    for needs, announced in manifests:
        parts = [f"sends {buffers.describe(spec)}" for _, spec, _ in announced]
        parts += [f"has out for {buffers.describe(needs)}"] if needs else []
        facts.append(", ".join(parts) or "fine")
    fix = "With out=, every array must have the dtype and shape that out has room for."
    raise rounds.mismatch(wait, facts, f"members disagree in {wait.call}", fix)
