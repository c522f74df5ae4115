"""Checking a client's arguments, and dividing them among the servers."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, wire
from rolemaker.ps.packing import IN_ARENA, Spec
from rolemaker.ps.pulling import Pull, staged_for, target_of
from rolemaker.ps.request import Request
from rolemaker.ps.routing import Route
from rolemaker.ps.served import Names, Pulls, Pushes, ServedTable, ServedTables
from rolemaker.ps.shards import Entry

Result = Callable[[], Any]  # gives a pull's result, once the replies have come


class Splitter(Request):
    """A request that is put together from a call's arguments. Nothing is sent if one is bad."""

    _routes: Mapping[int, tuple[Any, Route, tuple[int, ...], int]] = {}  # by id() of the ids
    _result: Result | None = None

    def __init__(self, call: str, timeout: float | None, tables: ServedTables) -> None:
        self.call, self.timeout, self.servers, self._tables = call, timeout, tables.servers, tables
        self.ops, self.replies = [], {}
        self.arrays = [[] for _ in tables.servers]

    def _add(self, array: Array, cuts: Sequence[slice]) -> int:
        """Give each server its slice. Returns the array's index, by which ops refer to it."""
        arrays = self.arrays
        if len(cuts) == 1:
            arrays[0].append(array)
        else:
            for its_arrays, cut in zip(arrays, cuts):  # noqa: B905
                its_arrays.append(array[cut])
        return len(arrays[0]) - 1

    def _add_shareable(self, array: Array, cuts: Sequence[slice]) -> int:
        place = self._add(array, cuts)
        for server, spec in self._arena_specs(array, cuts).items():
            self.arrays[server][place] = spec
        return place

    def _copy_to_arena(self, place: int) -> None:
        """Copy a dense push to the arena.

        That replaces MPI's copy, and neither borrows the caller's memory nor waits for the server.
        """
        for server in itertools.compress(self.servers, self._tables.maps_arena):
            share: Any = self.arrays[server][place]
            copy = self._tables.pool.shareable(share.shape, share.dtype)
            if specs := self._arena_specs(copy, [slice(0, share.size)] * len(self.servers)):
                copy[...], self.arrays[server][place] = share, specs[server]

    def _arena_specs(self, array: Array, cuts: Sequence[slice]) -> dict[int, Spec]:
        """If the array is in the arena: where its slice lies, for each server that maps the
        arena."""
        offset = self._tables.pool.offset_of(array)
        if offset is None:
            return {}
        self.in_arena += (array,)
        self.arena_recvbufs = self.arena_recvbufs or [{} for _ in self.servers]
        dtype, row, step, specs = array.dtype.char, array.shape[1:], array.strides[0], {}
        for server, cut in enumerate(cuts):
            if self._tables.maps_arena[server]:
                rows, start = cut.stop - cut.start, offset + cut.start * step
                specs[server] = dtype, (rows, *row), IN_ARENA, start, rows * step
        return specs

    def _route(self, table: ServedTable, ids: Any) -> tuple[Route, tuple[int, ...], int]:
        """The route, the rows' shape and the ids' index. One object of ids is sent only once."""
        if not self._routes:
            self._routes = {}
        if id(ids) not in self._routes:
            array = arguments.as_ids(table.name, ids)
            route = Route(array.ravel(), len(self.servers), self._tables.pool)
            place = self._add_shareable(route.ids, route.cuts)
            self._routes[id(ids)] = ids, route, array.shape, place  # type: ignore[index]
        _, route, shape, place = self._routes[id(ids)]
        return route, shape + table.shape, place

    def fill(self, pushes: Pushes, step: bool, pulls: Pulls | None) -> "Splitter":
        if pushes:
            entries = [self._add_values("push", name, *given) for name, given in pushes.items()]
            self.ops.append(("push", entries))
            self.pushes = True
        if step:
            self.ops.append(("step", None))
            self.ends_step = True
        if pulls:
            self._result = self._pull(*pulls, pushes)
        return self

    def result(self) -> Any:
        return self._result and self._result()

    # Changes

    def assign(self, name: str, values: Any, ids: Any) -> None:
        self.ops.append(("edit", self._add_values("assign", name, values, ids)))

    def remove(self, name: str, ids: Any) -> None:
        table = self._tables.sparse("remove", name)
        self.ops.append(("edit", (table.name, None, self._route(table, ids)[2])))

    def evict(self, name: str, unused_for: int) -> None:
        table = self._tables.sparse("evict", name)
        if not arguments.is_count(unused_for):
            raise ConfigError(f"unused_for is {unused_for!r}. Give a number of steps from 0 up.")
        self.ops.append(("evict", (table.name, int(unused_for))))

    def _add_values(self, call: str, name: str, given: Any, ids: Any) -> Entry:
        table = self._tables.checked(name, ids)
        is_narrowed = table.wire and call == "push"
        if ids is None:
            values = arguments.as_values(call, name, given, table.shape, table.dtype)
            if is_narrowed:
                bits = self._narrowed(table, values)
                return table.name, self._add_shareable(bits, table.cuts), None
            place, self.has_callers_memory = self._add(values, table.cuts), True
            if table.is_large:
                self._copy_to_arena(place)
            return table.name, place, None
        route, shape, ids_at = self._route(table, ids)
        rows = arguments.as_values(call, name, given, shape, table.dtype).reshape(-1, shape[-1])
        rows = route.summed(rows) if call == "push" else route.last(rows)
        rows = self._narrowed(table, rows) if is_narrowed else rows
        return table.name, self._add_shareable(rows, route.cuts), ids_at

    def _narrowed(self, table: ServedTable, values: Array) -> Array:
        assert table.wire
        bits = wire.narrowed(values, table.wire, self._tables.pool)
        if wire.has_overflowed(values, bits, table.wire):
            raise ConfigError(
                f"The push to {table.name!r} has a value too large for {table.wire}. Clip it, or "
                "give the table a wire with a wider range."
            )
        return bits

    # Pulls

    def _pull(self, names: Names, ids: Any, out: Any, creates: bool, pushes: Pushes) -> Result:
        entries: list[Entry] = []
        self.ops.append(("pull", {"entries": entries, "creates": bool(creates)}))
        self.pulls = True
        if type(names) is str or not isinstance(names, Mapping | list | tuple):
            return self._pull_one(entries, names, ids, out, pushes)  # type: ignore[arg-type]
        if ids is not None or out is not None:
            raise ConfigError(
                "ids and out go with one table. For several, pass {name: ids or None}."
            )
        if isinstance(names, Mapping):
            by_name = {
                name: self._pull_one(entries, name, its_ids, None, pushes)
                for name, its_ids in names.items()
            }
            return lambda: {name: result() for name, result in by_name.items()}
        results = [self._pull_one(entries, name, None, None, pushes) for name in names]
        return lambda: [result() for result in results]

    def _pull_one(
        self, entries: list[Entry], name: str, ids: Any, out: Any, pushes: Pushes
    ) -> Result:
        table = self._tables.checked(name, ids)
        # With no out, the result has the kind of this table's push, or else of the first push.
        like = (pushes.get(name) or next(iter(pushes.values())))[0] if pushes else None
        staged = None
        if any(map(arguments.needs_staging, (like, ids, out))):
            staged = staged_for(like, ids, out)
            out = staged.out if staged else out
        pull = Pull(table, len(entries), self.replies, self._tables.pool, out, staged)
        if ids is None:
            entries.append((table.name, None, None))
            if out is not None:
                pull.target = target_of(out, table.shape, table.dtype)
            if table.is_large:
                self._add_dense_recvbuf(table, pull)
            return pull.dense
        route, shape, ids_at = self._route(table, ids)
        entries.append((table.name, None, ids_at))
        pull.target = (
            np.empty(shape, table.dtype) if out is None else target_of(out, shape, table.dtype)
        )
        recvbuf = self._tables.pool.shareable((route.ids.size, shape[-1]), table.sent_dtype)
        self._add_recvbuf(pull, recvbuf, route.cuts)
        for server, spec in self._arena_specs(recvbuf, route.cuts).items():
            self.arena_recvbufs[server][pull.place] = spec
        return functools.partial(pull.sparse, route.places)

    def _add_dense_recvbuf(self, table: ServedTable, pull: Pull) -> None:
        """Choose a large dense pull's receive buffer: the result itself, if MPI may write there."""
        if table.wire:
            recvbuf = self._tables.pool.empty((table.size,), table.sent_dtype)
        elif pull.target is None:
            pull.target = np.empty(table.shape, table.dtype)
            recvbuf, pull.is_direct = pull.target.reshape(-1), True
        elif self.is_untimed and pull.target.flags.c_contiguous:
            recvbuf, pull.is_direct, self.has_lent_out = pull.target.reshape(-1), True, True
        else:
            recvbuf = self._tables.pool.empty((table.size,), table.dtype)
        self._add_recvbuf(pull, recvbuf, table.cuts)

    def _add_recvbuf(self, pull: Pull, recvbuf: Array, cuts: Sequence[slice]) -> None:
        pull.recvbuf, pull.shares = recvbuf, [recvbuf[cut] for cut in cuts]
        if not self.recvbufs:
            self.recvbufs = {}
        self.recvbufs[pull.place] = pull.shares  # type: ignore[index]
