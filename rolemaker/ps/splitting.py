"""Checking a client's arguments, and dividing them among the servers."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker._util.wording import listed
from rolemaker.collectives import buffers, staging
from rolemaker.collectives.buffers import Array, share_bounds
from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, wire
from rolemaker.ps.memory import Pool
from rolemaker.ps.request import Request
from rolemaker.ps.routing import Route, take_rows
from rolemaker.ps.shards import Entry
from rolemaker.ps.tables import TableSpec

Names = str | Sequence[str] | Mapping[str, Any]
Pushes = dict[str, tuple[Any, Any]]  # by table, values and ids


class ServedTable:
    """What a client knows of a table."""

    def __init__(self, name: str, spec: TableSpec, wire: str | None, servers: int) -> None:
        self.name, self.spec, self.wire = name, spec, wire
        self.is_sparse, self.shape, self.dtype = spec.is_sparse, spec.shape, np.dtype(spec.dtype)
        size = math.prod(spec.shape)
        self.cuts = [slice(*share_bounds(size, servers, at)) for at in range(servers)]  # if dense


class Splitter(Request):
    """A request that is put together from a call's arguments. Nothing is sent if one is bad."""

    def __init__(
        self, tables: Mapping[str, ServedTable], servers: Sequence[int], pool: Pool, is_change: bool
    ) -> None:
        super().__init__(servers, [])
        self.is_change = is_change
        self._tables, self._pool = tables, pool
        self._routes: dict[int, tuple[Any, Route, tuple[int, ...], int]] = {}  # by id() of the ids

    def _table(self, name: str, ids: Any) -> ServedTable:
        table = named_table(self._tables, name)
        if table.is_sparse == (ids is None):
            fix = "Give ids" if table.is_sparse else "Give no ids"
            raise ConfigError(f"The table {name!r} is {table.spec}. {fix}.")
        return table

    def _route(self, table: ServedTable, ids: Any) -> tuple[Route, tuple[int, ...], int]:
        """With the shape of the rows, and the ids' place. Ids that are given twice travel once."""
        if id(ids) not in self._routes:
            array = arguments.as_ids(table.name, ids)
            route = Route(array.ravel(), len(self.servers), self._pool)
            place = self.add(_cut(route.ids, route.cuts))
            self._routes[id(ids)] = ids, route, array.shape, place
        _, route, shape, place = self._routes[id(ids)]
        return route, shape + table.shape, place

    # Changes

    def push(self, pushes: Pushes) -> None:
        entries = []
        for name, (values, ids) in pushes.items():
            entries.append(self._add_values("push", name, values, ids))
        self.ops.append(("push", entries))
        self.pushes = True

    def end_step(self) -> None:
        self.ops.append(("step", None))
        self.ends_step = True

    def assign(self, name: str, values: Any, ids: Any) -> None:
        self.ops.append(("edit", self._add_values("assign", name, values, ids)))

    def remove(self, table: ServedTable, ids: Any) -> None:
        self.ops.append(("edit", (table.name, None, self._route(table, ids)[2])))

    def _add_values(self, call: str, name: str, given: Any, ids: Any) -> Entry:
        table, ids_at = self._table(name, ids), None
        if ids is None:
            values, cuts = (
                arguments.as_values(call, name, given, table.shape, table.dtype),
                table.cuts,
            )
            is_callers = True
        else:
            route, shape, ids_at = self._route(table, ids)
            rows = arguments.as_values(call, name, given, shape, table.dtype).reshape(-1, shape[-1])
            values, cuts = route.summed(rows) if call == "push" else route.last(rows), route.cuts
            is_callers = values is rows
        if table.wire and call == "push":
            values = self._narrowed(name, values, table.wire)
        elif is_callers:
            self.has_callers_memory = True
        return name, self.add(_cut(values, cuts)), ids_at

    def _narrowed(self, name: str, values: Array, kind: str) -> Array:
        bits = wire.narrowed(values, kind, self._pool)
        if wire.has_overflowed(values, bits, kind):
            raise ConfigError(
                f"The push to {name!r} has a value too large for {kind}. Clip it, or give the "
                "table a wire with a wider range."
            )
        return bits

    # Pulls

    def pull(
        self, names: Names, ids: Any, out: Any, creates: bool, pushes: Pushes, may_lend: bool
    ) -> Callable[[], Any]:
        """Returns what gives the result, once the rooms are filled."""
        entries: list[Entry] = []
        self.ops.append(("pull", (entries, creates)))
        self.pulls = True
        if type(names) is str or not isinstance(names, Mapping | list | tuple):
            return self._pull_one(entries, names, ids, out, pushes, may_lend)  # type: ignore[arg-type]
        if ids is not None or out is not None:
            raise ConfigError(
                "ids and out go with one table. For several, pass {name: ids or None}."
            )
        if isinstance(names, Mapping):
            by_name = {
                name: self._pull_one(entries, name, its_ids, None, pushes, False)
                for name, its_ids in names.items()
            }
            return lambda: {name: result() for name, result in by_name.items()}
        results = [self._pull_one(entries, name, None, None, pushes, False) for name in names]
        return lambda: [result() for result in results]

    def _pull_one(
        self, entries: list[Entry], name: str, ids: Any, out: Any, pushes: Pushes, may_lend: bool
    ) -> Callable[[], Any]:
        table, route, ids_at = self._table(name, ids), None, None
        shape, cuts = table.shape, table.cuts
        if ids is not None:
            route, shape, ids_at = self._route(table, ids)
            cuts = route.cuts
        entries.append((name, None, ids_at))
        # With no out, a table comes back like the values pushed to it, else like the first pushed.
        like = (pushes.get(name) or next(iter(pushes.values())))[0] if pushes else None
        staged = None
        if not (_is_plain(like) and _is_plain(ids) and _is_plain(out)):
            staged = _staged(like, ids, out)
            out = staged.out if staged else out
        if out is None:
            out = target = np.empty(shape, table.dtype)
            is_direct = True
        else:
            target = _target(out, shape, table.dtype)
            is_direct = may_lend and target.flags.c_contiguous
            self.has_lent_out |= is_direct
        room_shape = (route.ids.size, shape[-1]) if route else (target.size,)
        if is_direct and not table.wire and (route is None or route.keeps_order):
            self.rooms.append(_cut(target.reshape(room_shape), cuts))
            return functools.partial(staged.finish, out) if staged else lambda: out
        room = self._pool.empty(room_shape, wire.BITS if table.wire else table.dtype)
        self.rooms.append(_cut(room, cuts))
        pool = self._pool

        def result() -> Any:
            values = wire.widened(room, table.wire, table.dtype, pool) if table.wire else room
            if route is None:
                target[...] = values.reshape(shape)
            elif target.flags.c_contiguous:
                take_rows(target, values, route.places)
            else:
                target[...] = values[route.places].reshape(shape)
            return staged.finish(out) if staged else out

        return result


def named_table(tables: Mapping[str, ServedTable], name: Any) -> ServedTable:
    try:
        return tables[name]
    except (KeyError, TypeError):
        raise ConfigError(f"There is no table {name!r}. Use one of: {listed(tables)}.") from None


def named_pushes(tables: Mapping[str, ServedTable], name: Any, values: Any, ids: Any) -> Pushes:
    if isinstance(name, str):
        pushes = {name: (values, ids)}
    elif not isinstance(name, Mapping) or values is not None or ids is not None:
        raise ConfigError("push takes (name, values, ids), or one dict of tables and nothing else.")
    else:
        pushes = {
            key: item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            for key, item in name.items()
        }
    for key, (its_values, its_ids) in pushes.items():
        if its_ids is None and type(its_values) is not np.ndarray:  # noqa: SIM102
            if arguments.is_sparse_tensor(its_values) and named_table(tables, key).is_sparse:
                pushes[key] = arguments.rows_and_ids(key, its_values)
    return pushes


def _cut(array: Array, cuts: Sequence[slice]) -> Sequence[Array]:
    return (array,) if len(cuts) == 1 else [array[cut] for cut in cuts]


def _is_plain(value: Any) -> bool:
    """A quick test that it needs no staging."""
    return value is None or (type(value) is np.ndarray and value.dtype.kind != "V")


def _staged(like: Any, ids: Any, out: Any) -> staging.Staged | None:
    try:
        return staging.stage("recv", staging.unsent(like) or staging.unsent(ids), out)
    except buffers.Unusable as error:
        raise ConfigError(f"{error}.") from None


def _target(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    try:
        target = buffers.writable(out)[0]
    except buffers.Unusable as error:
        raise ConfigError(f"{error}.") from None
    if target.shape != shape or target.dtype != dtype:
        raise ConfigError(f"out is {target.dtype} {target.shape}. Pass {dtype} {shape}.")
    return target
