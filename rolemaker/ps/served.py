"""The tables, as a client knows them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from rolemaker._util.wording import listed
from rolemaker.collectives.buffers import share_bounds
from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, wire
from rolemaker.ps.memory import Pool
from rolemaker.ps.tables import TableSpec
from rolemaker.transport.message import EAGER_BYTES

Names = str | Sequence[str] | Mapping[str, Any]
Pushes = dict[str, tuple[Any, Any]]  # by table, values and ids
Pulls = tuple[Names, Any, Any, bool]  # names, ids, out, and whether rows are created


class ServedTable:
    def __init__(self, name: str, spec: TableSpec, wire_name: str | None, servers: int) -> None:
        # A plain str, even for an enum's member.
        self.name, self.spec, self.wire = str.__str__(name), spec, wire_name
        self.is_sparse, self.shape, self.dtype = spec.is_sparse, spec.shape, np.dtype(spec.dtype)
        self.sent_dtype = wire.BITS if wire_name else self.dtype
        self.size = math.prod(spec.shape)
        # If it is dense:
        self.cuts = [slice(*share_bounds(self.size, servers, at)) for at in range(servers)]
        self.is_large = self.cuts[0].stop * self.sent_dtype.itemsize > EAGER_BYTES


class ServedTables(dict[str, ServedTable]):
    """The tables by name, with the servers and the memory pool that their requests share."""

    def __init__(self, specs: Mapping[str, Any], pool: Pool, maps_arena: Sequence[bool]) -> None:
        self.servers, self.pool, self.maps_arena = range(len(maps_arena)), pool, maps_arena
        for name, (spec, wire_name) in specs.items():
            self[name] = ServedTable(name, spec, wire_name, len(maps_arena))

    def checked(self, name: Any, ids: Any) -> ServedTable:
        try:
            table = self[name]
        except TypeError:
            self.__missing__(name)
        if table.is_sparse == (ids is None):
            fix = "Give ids" if table.is_sparse else "Give no ids"
            raise ConfigError(f"The table {name!r} is {table.spec}. {fix}.")
        return table

    def sparse(self, call: str, name: Any) -> ServedTable:
        table = self[name] if isinstance(name, str) else self.__missing__(name)
        if not table.is_sparse:
            raise ConfigError(
                f"{call} is for sparse tables, and {name!r} is {table.spec}. Use pull or assign."
            )
        return table

    def __missing__(self, name: Any) -> NoReturn:
        raise ConfigError(f"There is no table {name!r}. Use one of: {listed(self)}.") from None

    def pushes(self, name: Any, values: Any, ids: Any) -> Pushes:
        """The arguments of ``push``, as values and ids by table."""
        if isinstance(name, str):
            pushes = {name: (values, ids)}
        elif not isinstance(name, Mapping) or values is not None or ids is not None:
            raise ConfigError(
                "push takes (name, values, ids), or one dict of tables and nothing else."
            )
        else:
            pushes = {
                key: item if isinstance(item, tuple) and len(item) == 2 else (item, None)
                for key, item in name.items()
            }
        for key, (given, its_ids) in pushes.items():
            may_be_rows = its_ids is None and type(given) is not np.ndarray
            if may_be_rows and arguments.is_sparse_tensor(given) and self[key].is_sparse:
                pushes[key] = arguments.rows_and_ids(key, given)
        return pushes
