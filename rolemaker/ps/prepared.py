"""Requests on small dense tables alone, which differ from call to call only in their values.

Such a request is worked out once on the client and once on each server, like a collective's
prepared op.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.ps import arguments, packing
from rolemaker.ps.engine import Op
from rolemaker.ps.packing import Packed
from rolemaker.ps.request import Request
from rolemaker.ps.served import Pulls, Pushes, ServedTable, ServedTables

_MOST_PREPARED = 256


class Prepared:
    """One request's layout.

    Its tables have one dtype, so their shares fill a block with no gaps.
    """

    def __init__(
        self,
        pushed: Sequence[ServedTable],
        step: bool,
        pulled: Sequence[ServedTable],
        servers: range,
    ) -> None:
        self.pushed, self.step, self.servers = pushed, step, servers
        self.ops: list[Op] = []
        if pushed:
            self.ops.append(("push", [(table.name, at, None) for at, table in enumerate(pushed)]))
        if step:
            self.ops.append(("step", None))
        if pulled:
            entries = [(table.name, None, None) for table in pulled]
            self.ops.append(("pull", {"entries": entries, "creates": True}))
        self.cuts = [[table.cuts[server] for table in pushed] for server in servers]
        self.bodies = [packing.encode((self.ops, _layout(pushed, at), None)) for at in servers]
        # For each pulled table, where each server's block has its share.
        specs = zip(*(_layout(pulled, server)[0] for server in servers), strict=True)
        spans = ([slice(offset, offset + size) for *_, offset, size in each] for each in specs)
        self.pulled = list(zip(pulled, spans, strict=True))


def _layout(tables: Sequence[ServedTable], server: int) -> packing.Layout:
    return packing.pack([np.empty(t.size, t.dtype)[t.cuts[server]] for t in tables])[0]


class PreparedRequest(Request):
    is_prepared = True

    def __init__(
        self, call: str, timeout: float | None, prepared: Prepared, values: list[Array], pulls: Any
    ) -> None:
        self.call, self.timeout, self.servers, self.replies = call, timeout, prepared.servers, {}
        self.pushes, self.ends_step, self.pulls = bool(values), prepared.step, bool(pulls)
        self._prepared, self._values, self._pulls = prepared, values, pulls

    def packed(self, server: int) -> Packed:
        shares: Any = map(np.ndarray.__getitem__, self._values, self._prepared.cuts[server])
        block = b"".join(shares)
        return self._prepared.bodies[server], block, (), len(block)

    def result(self) -> Any:
        if not self.pulls:
            return None
        blocks, arrays = [], []
        for server in self.servers:
            blocks.append(memoryview(self.replies[server].block))
        for table, spans in self._prepared.pulled:
            joined = b"".join(map(memoryview.__getitem__, blocks, spans))
            arrays.append(np.ndarray(table.shape, table.dtype, joined).copy())
        kind, names, out = self._pulls
        if out is not None:
            out[...] = arrays[0]
            return out
        if kind is str:
            return arrays[0]
        return dict(zip(names, arrays, strict=True)) if kind is dict else arrays


class PreparedRequests:
    """A client's cache.

    Any request that it declines goes to a ``Splitter``, which reports errors.
    """

    def __init__(self, tables: ServedTables) -> None:
        self._tables = tables
        self._by_names: dict[object, Prepared | None] = {}

    def request(
        self, call: str, timeout: float | None, pushes: Pushes, step: bool, pulls: Pulls | None
    ) -> PreparedRequest | None:
        names, ids, out, _ = pulls or ((), None, None, None)
        if (kind := type(names)) is not str:
            if out is not None or not _has_no_ids(names):
                return None
            names = tuple(names)
        try:
            prepared = self._by_names[key := (tuple(pushes), step, names)]
        except KeyError:
            prepared = self._prepare(key, tuple(pushes), step, names)
        except TypeError:  # an unhashable name
            return None
        if prepared is None or ids is not None or (pulls and not names):
            return None
        if out is not None and not _fits(out, prepared.pulled[0][0]):
            return None
        values = []
        for table, (given, its_ids) in zip(prepared.pushed, pushes.values()):  # noqa: B905
            if its_ids is not None or arguments.needs_staging(given):
                return None
            values.append(arguments.as_values("push", table.name, given, table.shape, table.dtype))
        return PreparedRequest(call, timeout, prepared, values, pulls and (kind, names, out))

    def _prepare(self, key: object, pushed: Any, step: bool, pulled: Any) -> Prepared | None:
        names = [*pushed, *([pulled] if type(pulled) is str else pulled)]
        used = [self._tables[name] for name in names if name in self._tables]
        are_small = not any(table.is_sparse or table.is_large or table.wire for table in used)
        prepared = None
        if are_small and len(used) == len(names) and len({table.dtype for table in used}) <= 1:
            split = len(pushed)
            prepared = Prepared(used[:split], bool(step), used[split:], self._tables.servers)
        if len(self._by_names) >= _MOST_PREPARED:
            self._by_names.clear()
        self._by_names[key] = prepared
        return prepared


def _has_no_ids(names: Any) -> bool:
    if isinstance(names, Mapping):
        return type(names) is dict and set(map(type, names.values())) <= {type(None)}
    return isinstance(names, list | tuple)


def _fits(out: Any, table: ServedTable) -> bool:
    is_array = type(out) is np.ndarray and out.flags.writeable
    return is_array and out.shape == table.shape and out.dtype == table.dtype
