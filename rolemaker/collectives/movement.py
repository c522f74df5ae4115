"""The prepared ops of all_gather, broadcast, gather, scatter and all_to_all."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from rolemaker._util import interrupts
from rolemaker.backends.base import Array, Move, Read, as_bytes, share_bounds
from rolemaker.collectives import announcements, buffers, scheduled_moves
from rolemaker.collectives.announcements import EACH, EVERYONE, UNIT_BITS, Announcement, Piece, Plan
from rolemaker.collectives.buffers import OBJECT, Spec, Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.signatures import signature

_ONE_VALUE = ("broadcast", "scatter")  # the others give a list
_LISTS = (list, tuple)
_USUAL_OBJECTS = frozenset((*_LISTS, dict, str))


def bind_one(comm: Communicator, call: str, root: int | None, dest: int, x: Any, out: Any) -> Bound:
    """For a member that sends one value, to ``dest``."""
    if out is not None and type(x) is not np.ndarray and not buffers.is_tensor(x):
        x = buffers.view(x)[0]
    spec: Spec
    data: Any
    if comm.shm and type(x) not in _USUAL_OBJECTS and (number := buffers.view_number(x)):
        spec, data = (number[1], number[0].dtype, ()), number[0].ravel()
    else:
        most_small = comm.backend.record_bytes - announcements.ROOM_FOR_SMALL_OBJECT
        spec, data = buffers.pack(x, most_small)
    if out is None and type(data) is bytes:
        return comm.prepared[Movement, call, root, dest, (spec,), False, None, 0].run, ((data,),)
    return _bind(comm, call, root, dest, (spec,), (data,), out)


def bind_each(comm: Communicator, call: str, root: int | None, x: Any, out: Any) -> Bound:
    """For a member that sends each one an item of a list, or rows of an array."""
    if isinstance(x, _LISTS):
        if len(x) != comm.size:
            raise Unusable(
                f"a list of {len(x)} items; pass one for each of the {comm.size} members, or an "
                "array to have it split"
            )
    elif not ((isinstance(x, np.ndarray) or buffers.is_tensor(x)) and x.ndim):
        raise Unusable(f"a {type(x).__name__} with nothing to split; pass a list or an array")
    elif buffers.is_plain_array(x):
        spec, data = buffers.pack(x)
        return _bind(comm, call, root, EACH, spec, (data,), out, is_rows=True)
    else:
        x = [x[slice(*share_bounds(len(x), comm.size, at))] for at in range(comm.size)]
    specs, data = zip(*map(buffers.pack, x))  # noqa: B905, as each is a pair
    return _bind(comm, call, root, EACH, specs, data, out)


def bind_none(comm: Communicator, call: str, root: int, out: Any) -> Bound:
    """For a member that only receives."""
    return _bind(comm, call, root, EVERYONE, (), (), out)


def _bind(
    comm: Communicator,
    call: str,
    root: int | None,
    dest: int,
    specs: Any,
    data: Sequence[Any],
    out: Any,
    is_rows: bool = False,
) -> Bound:
    target = out_spec = None
    if out is not None:
        target, form = buffers.writable(out)
        out_spec = (form, target.dtype, target.shape)
    key = Movement, call, root, dest, specs, is_rows, out_spec
    x = data[0] if data else None
    if comm.shm and len(data) < 2 and type(x) is not bytes:
        prepared = comm.prepared[(*key, comm.shm.arrays.place_of(x))]
        # Scheduling triples the cost of a shape that comes only once, as ragged ones often do.
        is_worth_it, prepared.is_seen = prepared.is_seen or bool(comm.shm.arrays.allocations), True
        if is_worth_it and scheduled_moves.can_fill(prepared, comm.rank, x, target):
            scheduled = comm.prepared[scheduled_moves.schedule, prepared]
            return comm.bind_scheduled(scheduled, x, target, out)
    return comm.prepared[(*key, 0)].run, (data, out, target)


def _plan(comm: Communicator, starts: Sequence[bytes]) -> Plan:
    return Plan(comm.rank, starts)


class Movement:
    """Each member announces its values as it checks in. Small ones ride along; the rest follow."""

    def __init__(
        self,
        comm: Communicator,
        call: str,
        root: int | None,
        dest: int,
        specs: Any,
        is_rows: bool,
        out_spec: Spec | None,
        place: int,
    ) -> None:
        """``specs`` has one for each value; if ``is_rows``, it is that of the array to split."""
        if is_rows:
            form, dtype, (rows, *rest) = specs
            bounds = [share_bounds(rows, comm.size, at) for at in range(comm.size)]
            specs = [(form, dtype, (stop - start, *rest)) for start, stop in bounds]
        self._comm, self.call, self._specs, self._is_rows = comm, call, specs, is_rows
        self.own = comm.rank if dest == EACH else 0  # which value is for this member
        self.gives_one, self.is_for_all = call in _ONE_VALUE, call in ("all_gather", "broadcast")
        self.out_spec = self._wanted = out_spec
        if out_spec and not self.gives_one:
            self._wanted = _check_stacked(out_spec, specs[self.own], comm.size)
        self.signature = signature(call) if root is None else signature(call, f"root {root}")
        self.announced = Announcement(
            comm.rank, dest, specs, self._wanted, place, comm.backend.record_bytes
        )
        self._sends_only_objects = {spec[0] for spec in specs} == {OBJECT}
        self.is_seen = False
        self._plan: Plan | None = None  # of the last call; the next usually has the same
        stops = list(itertools.accumulate(self.announced.lengths))
        self.cuts = list(map(slice, [0, *stops], stops))

    def run(self, data: Sequence[Any], out: Any = None, target: Array | None = None) -> Any:
        comm, announced = self._comm, self.announced
        record = b"".join((announced.start, *data)) if announced.has_bytes else announced.start
        records = comm.backend.check_in(self.signature.fingerprint, record)
        if records is None:
            comm.disagree(self.signature)
        return self.finish(records, data, out, target)

    def plan_for(self, records: Sequence[bytes]) -> Plan:
        plan = self._plan
        if plan is None or not all(map(bytes.startswith, records, plan.starts)):
            starts = tuple(each[: each[0] << UNIT_BITS] for each in records)
            plan = self._plan = self._comm.prepared[_plan, starts]
        return plan

    def finish(
        self, records: Sequence[bytes], data: Sequence[Any], out: Any, target: Array | None
    ) -> Any:
        """All that follows the check-in."""
        plan = self.plan_for(records)
        pieces = plan.read(self._exchange_cells(plan)) if plan.untabled else plan.pieces
        if self._sends_only_objects:
            self._comm.pickled_bytes = sum(map(len, data))
        elif not data and (first := pieces[0]).spec[0] == OBJECT:
            nbytes = (
                len(records[first.source][first.cut]) if first.is_in_record else first.spec[2][0]
            )
            self._comm.pickled_bytes = nbytes
        if plan.may_not_fit:
            self._check_outs(pieces)
        if not plan.is_all_in_records:
            return self._run_in_bulk(plan, pieces, records, data, out, target)
        if target is not None:
            joined = b"".join([records[piece.source][piece.cut] for piece in pieces])
            target[...] = np.ndarray(target.shape, target.dtype, joined)
            return out
        values = []
        try:
            for piece in pieces:
                values.append(piece.load(records[piece.source][piece.cut]))
        except Exception as error:
            self._fail_to_load(piece, records[piece.source][piece.cut], error)
        return values[0] if self.gives_one else values or None

    def _run_in_bulk(
        self,
        plan: Plan,
        pieces: Sequence[Piece],
        records: Sequence[bytes],
        data: Sequence[Any],
        out: Any,
        target: Array | None,
    ) -> Any:
        contents: list[Any] = [records[piece.source][piece.cut] for piece in pieces]
        self._move(plan, pieces, data, contents, target)
        if target is not None:
            return out
        contents = list(map(self.load, pieces, contents))
        return contents[0] if self.gives_one else contents or None

    def load(self, piece: Piece, content: Any) -> Any:
        try:
            return piece.load(content)
        except Exception as error:
            self._fail_to_load(piece, content, error)

    def _fail_to_load(self, piece: Piece, content: Any, error: Exception) -> NoReturn:
        comm = self._comm
        comm.finish_communicating()
        if not interrupts.is_repeatable(error, piece.load, content):
            raise error
        raise buffers.unreadable(comm.work().label, comm.name_of(piece.source), error) from error

    def _move(
        self,
        plan: Plan,
        pieces: Sequence[Piece],
        data: Sequence[Any],
        contents: list[Any],
        target: Array | None,
    ) -> None:
        """Fill ``target``, or else replace the ``contents`` that were not in the records."""
        comm, values = self._comm, list(map(buffers.flat, data))
        if self._is_rows:
            values = [values[0][cut] for cut in self.cuts]
        whole = None
        if target is None:
            for at, piece in enumerate(pieces):
                contents[at] = contents[at] if piece.is_in_record else buffers.allocate(piece.spec)
            recvbufs = [None if type(each) is bytes else as_bytes(each) for each in contents]
        else:
            whole = as_bytes(
                target if target.flags.c_contiguous else np.empty_like(target, order="C")
            )
            size = whole.size // len(pieces)
            recvbufs = [whole[at * size : (at + 1) * size] for at in range(len(pieces))]
            values = self._apart_from(whole, values, pieces, recvbufs)
        reads = []
        for piece, recvbuf, content in zip(pieces, recvbufs, contents, strict=True):
            if recvbuf is None or not recvbuf.size:
                continue
            if piece.is_in_record:
                recvbuf[:] = buffers.flat(content)
            elif piece.source == comm.rank:
                recvbuf[:] = values[self.own]
            else:
                reads.append(Read(piece.source, piece.cut.start, recvbuf))
        if plan.longest and comm.size > 1:
            sends = [(dest, values[at]) for at, dest in self.announced.sends]
            is_lent = target is not None and target.flags.c_contiguous
            if self.is_for_all:
                is_packed = plan.all_have_out and all(plan.lengths)  # so none came in a record
                sends = [(dest, recvbufs[comm.rank] if is_packed else data) for dest, data in sends]  # type: ignore[misc]
                move = Move(plan.lengths, plan.longest, sends, reads, is_lent)
                comm.backend.all_gather(move._replace(whole=whole) if is_packed else move)
            else:
                comm.backend.all_to_all(Move(plan.lengths, plan.longest, sends, reads, is_lent))
        if target is not None and whole is not None and not target.flags.c_contiguous:
            target[...] = np.ndarray(target.shape, target.dtype, whole)

    def _apart_from(
        self,
        whole: Array,
        values: Sequence[Array],
        pieces: Sequence[Piece],
        recvbufs: Sequence[Any],
    ) -> list[Array]:
        """Copy the values that others' would land on."""
        apart = list(values)
        for at, value in enumerate(values):
            if np.may_share_memory(value, whole):
                own = [
                    r for p, r in zip(pieces, recvbufs, strict=True) if p.source == self._comm.rank
                ]
                if at != self.own or value.ctypes.data != own[0].ctypes.data:
                    apart[at] = value.copy()
        return apart

    def _exchange_cells(self, plan: Plan) -> dict[int, bytes]:
        comm, rank, cells = self._comm, self._comm.rank, self.announced.cells
        widths = {source: plan.heads[source].width for source in plan.untabled}
        recvbufs = {source: np.empty(width, np.uint8) for source, width in widths.items()}
        sends = []
        if rank in widths:
            sends = [(to, buffers.flat(cells[to % len(cells)])) for to in range(comm.size)]
            recvbufs[rank] = sends.pop(rank)[1]
        reads = [
            Read(source, width * (rank - (rank > source)), recvbufs[source])
            for source, width in widths.items()
            if source != rank
        ]
        if comm.size > 1:
            lengths = [widths.get(source, 0) * (comm.size - 1) for source in range(comm.size)]
            comm.backend.all_to_all(Move(lengths, max(widths.values()), sends, reads))
        return {source: recvbuf.tobytes() for source, recvbuf in recvbufs.items()}

    def _check_outs(self, pieces: Sequence[Piece]) -> None:
        """Each member sees only what is sent to it, so they must compare notes."""
        comm, wanted = self._comm, self._wanted
        fits = not wanted or {buffers.layout(p.spec) for p in pieces} == {buffers.layout(wanted)}
        parts = list(dict.fromkeys(f"sends {buffers.describe(spec)}" for spec in self._specs))
        parts += [f"has out for {buffers.describe(wanted)}"] if wanted else []
        notes = comm.gather_objects(self.signature, (fits, ", ".join(parts) or "fine"))
        if not all(fits for fits, _ in notes):
            fix = "With out=, every array must have the dtype and shape that out has room for."
            raise comm.mismatch(
                [fact for _, fact in notes], f"members disagree in {self.call}", fix
            )


def _gathered_shapes(shape: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    """Stacked, or joined along the first axis."""
    return [(size, *shape), *([(size * shape[0], *shape[1:])] if shape else [])]


def _check_stacked(out_spec: Spec, spec: Spec, size: int) -> Spec:
    is_alike = buffers.layout((*out_spec[:2], ())) == buffers.layout((*spec[:2], ()))
    if not (is_alike and out_spec[2] in _gathered_shapes(spec[2], size)):
        raise Unusable(
            f"out is {buffers.describe(out_spec)}; it must hold {size} of "
            f"{buffers.describe(spec)}, stacked or joined along the first axis"
        )
    return spec
