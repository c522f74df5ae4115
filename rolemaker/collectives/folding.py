"""Reductions with the user's own function, which is applied to whole values in rank order.

Small values travel with the check-in. Large ones stay where they are, and the running total passes
from each member to the next. A result that several members keep is computed once, so that all get
the same even from a function that draws random numbers. But if the function reads variables that
may differ between members, every member computes every step, and they compare the results.
"""

import contextlib
import functools
import pickle
import reprlib
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rolemaker.backends.base import Move, Read
from rolemaker.collectives import buffers, functions, ops
from rolemaker.collectives.buffers import BFLOAT16, OBJECT, Spec, Unusable
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.operands import EXSCAN, SCANS, as_array, call_signature, terms_of
from rolemaker.collectives.signatures import Signature
from rolemaker.errors import MismatchError, RoleMakerError

_ROOM_FOR_DESCRIPTION = 512  # of a record's bytes


class Parcel(NamedTuple):
    """A value, as it travels."""

    spec: Spec
    data: Any  # if this is ``bytes``, each call of ``opened`` gives a new copy


class _Failure(NamedTuple):
    pickled: bytes
    text: str  # with the traceback


def bind(
    comm: Communicator, x: Any, out: Any, function: ops.Function, call: str, root: int | None
) -> Bound:
    name, code = functions.describe(function)
    if call == "reduce_scatter" and not _has_rows(x):
        raise Unusable(f"a {type(x).__name__}, which cannot be split; pass an array or a list")
    if out is not None:
        buffers.writable(out)
    agreed = comm.prepared[_signature, call, name, root]
    return _run, (Fold(comm, agreed, function, code, call, root), parcel(x), out)


def _signature(comm: Communicator, call: str, name: str, root: int | None) -> Signature:
    return call_signature(call, f"the function {name}", root)


def _run(fold: "Fold", own: Parcel, out: Any) -> Any:
    result, comm = fold.run(own), fold.comm
    if not fold.is_kept:
        return None
    try:
        if fold.call == "reduce_scatter":
            result = _own_rows(comm, result)
        return result if out is None else store(result, out)
    except Unusable as error:
        raise MismatchError(f"{comm.work().label}: {error}.") from None


def _has_rows(value: Any) -> bool:
    return isinstance(value, Sequence) or bool(getattr(value, "ndim", 0))


def _own_rows(comm: Communicator, total: Any) -> Any:
    if not _has_rows(total):
        raise Unusable(f"op gave a {type(total).__name__}, which cannot be split; give an array")
    rows = total[slice(*buffers.share_bounds(len(total), comm.size, comm.rank))]
    # The copy frees the other rows.
    return opened(parcel(rows)) if buffers.is_plain_array(rows) else rows


def store(result: Any, out: Any) -> Any:
    (array, _), (target, form) = as_array(result), buffers.writable(out)
    dtype = np.dtype(np.float32) if form == BFLOAT16 else target.dtype
    if array.shape != target.shape or not np.can_cast(array.dtype, dtype, "same_kind"):
        raise Unusable(
            f"op gave {array.dtype} {array.shape}, but out is "
            f"{buffers.describe((form, target.dtype, target.shape))}; pass an out that fits"
        )
    if form == BFLOAT16:
        out.detach().copy_(buffers.restore(array, buffers.TENSOR))
    else:
        target[...] = array
    return out


def parcel(value: Any) -> Parcel:
    spec, data = buffers.pack(value)
    return Parcel(buffers.portable(spec), data if spec[0] == OBJECT else data.tobytes())


def opened(sent: Parcel) -> Any:
    return buffers.unpack(*sent)


class Fold:
    """One call. The function sees only copies, and whatever it raises, every member raises."""

    def __init__(
        self,
        comm: Communicator,
        agreed: Signature,
        function: ops.Function,
        code: functions.Code,
        call: str,
        root: int | None,
    ) -> None:
        self.comm, self.call, self._root = comm, call, root
        self._agreed, self._function, self._code = agreed, function, code
        self.is_kept = root in (None, comm.rank) and terms_of(comm, call) > 0
        self._error: Exception | None = None

    def run(self, own: Parcel) -> Any:
        comm = self.comm
        is_small = len(own.data) + _ROOM_FOR_DESCRIPTION <= max(comm.backend.record_bytes, 4096)
        records = comm.gather_objects(self._agreed, (tuple(self._code), own if is_small else None))
        codes, parcels = [functions.Code(*code) for code, _ in records], [p for _, p in records]
        self._compare(codes)
        if functions.are_same(codes):
            holder, total = self._fold_once(own, parcels)
        else:
            holder, total = 0, self._fold_everywhere(own, parcels)
        comm.finish_communicating()
        if not self.is_kept:
            return None
        assert total
        try:
            return opened(total)
        except Exception as error:
            raise buffers.unreadable(comm.work().label, comm.name_of(holder), error) from error

    def _compare(self, codes: list[functions.Code]) -> None:
        if functions.are_different(codes):
            facts = [f"op has code {code.fingerprint:016x}, {code.place}" for code in codes]
            problem = f"members disagree in {self._agreed.call}"
            raise self.comm.mismatch(facts, problem, "Every member must pass the same function.")

    def _fold_once(self, own: Parcel, parcels: Sequence[Any]) -> tuple[int, Parcel | None]:
        """The member that computed this member's total, and the total."""
        comm = self.comm
        if all(parcels):
            holder = self._root or 0
            is_needed = self.is_kept if self.call in SCANS else comm.rank == holder
            total = self._fold(parcels[: terms_of(comm, self.call)]) if is_needed else None
        else:
            holder, total = comm.size - 1, self._pass_along(own)
        if self.call in SCANS or holder == self._root:
            self._share(None)
            return holder, total
        return holder, self._share(total if comm.rank == holder else None)[holder]

    def _fold_everywhere(self, own: Parcel, parcels: Sequence[Parcel | None]) -> Parcel | None:
        comm, total, kept = self.comm, None, None
        for member in range(comm.size - (self.call == EXSCAN)):
            term = parcels[member] or self._share(own if comm.rank == member else None)[member]
            total = term if total is None else self._agreed_step(total, term, member)
            if member + 1 == terms_of(comm, self.call):
                kept = total
        return kept

    def _agreed_step(self, total: Parcel, term: Parcel, member: int) -> Parcel:
        comm = self.comm
        results: list[Parcel] = self._share(self._fold([total, term]))
        if all(_are_equal(results[0], each) for each in results[1:]):
            return results[0]
        firsts = [[_are_equal(each, other) for other in results].index(True) for each in results]
        numbers = {first: number for number, first in enumerate(dict.fromkeys(firsts), 1)}
        raise comm.mismatch(
            [f"result {numbers[first]}: {_brief(results[first])}" for first in firsts],
            f"op differs between members, at the value of {comm.name_of(member)}, in "
            f"{self._agreed.call}",
            "Every member's function must give the same result. Check the variables that it reads.",
        )

    def _fold(self, parcels: Iterable[Parcel]) -> Parcel | None:
        try:
            self.comm.is_in_users_op = True
            return parcel(functools.reduce(self._function, map(opened, parcels)))
        except Unusable as error:
            self._error = MismatchError(f"{self.comm.work().label}: op gave {error}.")
        except Exception as error:
            self._error = error
        finally:
            self.comm.is_in_users_op = False
        return None

    def _pass_along(self, own: Parcel) -> Parcel | None:
        """Pass the running total from each member to the next. Returns the total for this one."""
        comm, total = self.comm, None if self.call == EXSCAN and not self.comm.rank else own
        passed: Parcel | None = own
        for source in range(comm.size - 1):
            header = (passed.spec, len(passed.data)) if passed and comm.rank == source else None
            spec, length = self._share(header)[source]
            recvbuf = bytearray(length if comm.rank == source + 1 else 0)
            sends = [(source + 1, buffers.flat(passed.data))] if passed and header else []
            reads = [Read(source, 0, np.frombuffer(recvbuf, np.uint8))] if recvbuf else []
            if length:
                lengths = [length * (member == source) for member in range(comm.size)]
                comm.backend.all_to_all(Move(lengths, length, sends, reads))
            if comm.rank == source + 1 and self.call == EXSCAN:
                total = Parcel(spec, bytes(recvbuf))
                passed = self._fold([total, own]) if comm.rank < comm.size - 1 else None
            elif comm.rank == source + 1:
                total = passed = self._fold([Parcel(spec, recvbuf), own])
        return total

    def _share(self, item: object) -> list[Any]:
        """All-gather ``item``.

        If the function has failed on any member, raise its error instead.
        """
        comm, error = self.comm, self._error
        items = comm.gather_objects(self._agreed, item if error is None else _failure(error))
        for member, each in enumerate(items):
            if isinstance(each, _Failure):
                comm.finish_communicating()
                if member == comm.rank and error is not None:
                    raise error
                where = RoleMakerError(
                    f"{comm.work().label}: op raised on {comm.name_of(member)}.\n{each.text}"
                )
                if (rebuilt := _rebuilt(each.pickled)) is None:
                    raise where
                raise rebuilt from where
        return items


def _are_equal(one: Any, other: Any) -> bool:
    """Compare by value, since a set's order and a tensor's pickle differ between processes."""
    if type(one) is not type(other):
        return False
    if isinstance(one, Parcel):
        return one == other or _are_equal(opened(one), opened(other))
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_are_equal(one[k], other[k]) for k in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    with contextlib.suppress(Exception):  # as when == is element by element
        if buffers.is_plain_array(one):
            one, other = buffers.view(one)[0], buffers.view(other)[0]
            return np.array_equal(one, other, equal_nan=one.dtype.kind in "fc")
        if pickle.dumps(one) == pickle.dumps(other) or one == other:
            return True
    return bool(getattr(one, "__dict__", None)) and _are_equal(vars(one), vars(other))


def _brief(sent: Parcel) -> str:
    value = opened(sent)
    if type(value) is list:  # as in an all_reduce_many
        value = [opened(each) if isinstance(each, Parcel) else each for each in value]
    return " ".join(reprlib.repr(value).split())


def _failure(error: Exception) -> _Failure:
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
    return _Failure(pickled, "".join(traceback.format_exception(error)).rstrip())


def _rebuilt(pickled: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(pickled)
