"""All of one server's shards, and the changes to them that wait for the end of a step."""

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.ps import wire
from rolemaker.ps.dense import DenseShard
from rolemaker.ps.memory import Pool
from rolemaker.ps.optimizers import Update
from rolemaker.ps.shard import Push
from rolemaker.ps.sparse import SparseShard
from rolemaker.ps.tables import Sparse, Table, initial_values

AnyShard = DenseShard | SparseShard
Entry = tuple[str, Any, Any]  # a table, and the indexes of its values and ids in the arrays

_BUSY = operator.attrgetter("busy")
_MOST_HELD = 8  # a worker's pushes to a sparse table in one step are added up at this many


class Edit(NamedTuple):
    """A change that bypasses the optimizer."""

    client: int
    position: int  # among that client's ops
    table: str
    values: Any = None  # to assign; None to remove
    ids: Any = None
    unused_since: int | None = None  # to evict the rows whose last use was before this step


class Shards:
    """A push or edit may be *held* until its step closes.

    A timed section subtracts the shard's ``busy`` from its start time, and sets ``busy`` at its
    end. So a nested section counts only once.
    """

    def __init__(self, tables: Mapping[str, Table], place: tuple[int, int]) -> None:
        self.pool = pool = Pool()
        self.by_name: dict[str, AnyShard] = {
            name: (SparseShard if isinstance(each, Sparse) else DenseShard)(
                name, each, pool, *place
            )
            for name, each in tables.items()
        }
        self.now = 0  # the step that counts as a row's last use
        self.weight = 1.0  # the factor for each push
        self.push_staleness: Counter[int] = Counter()
        self.edits: list[Edit] = []  # held, as pushes are
        self._holding: dict[AnyShard, None] = {}
        self._dense = [each for each in self.by_name.values() if isinstance(each, DenseShard)]

    def busy(self) -> float:
        return float(sum(map(_BUSY, self.by_name.values())))

    def settle(self) -> None:
        """Make the updates that were put off."""
        for shard in self._dense:
            if shard.due:
                shard.settle()

    # Pulls

    def pull(
        self,
        client: int,
        entries: Sequence[Entry],
        arrays: Sequence[Array],
        creates: bool,
        recvbufs: Mapping[int, Array] | None,
    ) -> list[Array]:
        """The pulled arrays. A dense one may be the shard's own values, with an update still due.

        Sparse rows are written to the buffer that ``recvbufs`` has for their entry's index, if any.
        """
        pulled: list[Array] = []
        for name, _, ids_at in entries:
            shard = self.by_name[name]
            began, ids, narrow = perf_counter() - shard.busy, None, shard.table.wire
            recvbuf = recvbufs.get(len(pulled)) if recvbufs else None
            shard.pulled_at[client] = shard.updates
            if isinstance(shard, DenseShard):
                if narrow:
                    shard.settle()
                values = shard.values
            else:
                ids, into = arrays[ids_at], None if narrow else recvbuf
                values = shard.pull(ids, self.now, into) if creates else shard.look_up(ids, into)
            if self.edits:
                values = self._with_own_edits(client, shard, values, ids)
            pulled.append(wire.narrowed(values, narrow, self.pool, recvbuf) if narrow else values)
            shard.busy = perf_counter() - began
        return pulled

    def _with_own_edits(self, client: int, shard: AnyShard, values: Array, ids: Any) -> Array:
        """A worker sees what it has assigned or removed, before the others do."""
        for edit in self.edits:
            if (edit.client, edit.table, edit.unused_since) != (client, shard.name, None):
                continue
            if ids is None:
                values = edit.values
                continue
            both, places, rows = np.intersect1d(ids, edit.ids, True, return_indices=True)
            if edit.values is None:
                values[places] = initial_values(shard.table, shard.name, both)
            else:
                values[places] = edit.values[rows]
        return values

    # Pushes

    def push(
        self, client: int, entries: Sequence[Entry], arrays: Sequence[Array], step: int | None
    ) -> None:
        """Apply the pushes as part of ``step``, or hold them if ``step`` is None."""
        for name, values_at, ids_at in entries:
            shard, values = self.by_name[name], arrays[values_at]
            if shard.table.wire:
                values = wire.widened(values, shard.table.wire, shard.table.dtype, self.pool)
            push = (values, None if ids_at is None else arrays[ids_at])
            if step is not None:
                missed = shard.updates - shard.pulled_at.get(client, shard.updates)
                self._apply(shard, [push], step, missed)
            elif (held := shard.held.get(client)) is None:
                shard.held[client], self._holding[shard] = [push], None
            else:
                held.append(push)
                if ids_at is None or len(held) >= _MOST_HELD:
                    held[:] = [shard.merged(held)]

    def _apply(self, shard: AnyShard, pushes: Sequence[Push], step: int, staleness: int) -> None:
        began = perf_counter() - shard.busy
        shard.updates += 1
        self.push_staleness[staleness] += 1
        shard.apply(pushes, self.weight, Update(step, shard.updates, staleness), self.now)
        shard.busy = perf_counter() - began

    def release(self, step: int, positions: Mapping[int, int] | None = None) -> None:
        """Make the held edits, up to each client's position, and then apply the held pushes.

        Both go in the order of ranks, so the bits never vary.
        """
        if self.edits:
            edits, self.edits = sorted(self.edits, key=lambda edit: edit[:2]), []
            for edit in edits:
                if positions is None or edit.position <= positions.get(edit.client, 0):
                    self._make(edit)
                else:
                    self.edits.append(edit)
        for shard in list(self._holding):
            del self._holding[shard]
            held, shard.held = shard.held, {}
            pushes: list[Push] = []
            for client in sorted(held):
                pushes += held[client]
            if pushes:
                self._apply(shard, pushes, step, 0)

    def drop_held(self, clients: Collection[int]) -> None:
        for shard in self._holding:
            shard.held = {each: held for each, held in shard.held.items() if each not in clients}

    # Edits

    def edit(self, edit: Edit, is_held: bool) -> int:
        """Make or hold an edit. Returns how many rows it evicts or, if held, would evict now."""
        shard = self.by_name[edit.table]
        if edit.unused_since is None and (held := shard.held.get(edit.client)):
            # What that client pushed before is overwritten.
            held[:] = [] if edit.ids is None else [_without(push, edit.ids) for push in held]
        if not is_held:
            return self._make(edit)
        self.edits.append(edit)
        if isinstance(shard, SparseShard) and edit.unused_since is not None:
            return sum(map(len, shard.unused_since(edit.unused_since, self.now)))
        if isinstance(shard, SparseShard) and edit.values is not None:
            shard.touch(edit.ids, self.now)  # so that no eviction in this step frees its rows
        return 0

    def _make(self, edit: Edit) -> int:
        shard, evicted = self.by_name[edit.table], 0
        began = perf_counter() - shard.busy
        if isinstance(shard, DenseShard):
            shard.assign(edit.values)
        elif edit.unused_since is not None:
            for rows in shard.unused_since(edit.unused_since, self.now):
                shard.index.free(rows)
                evicted += rows.size
        elif edit.values is None:
            shard.remove(edit.ids)
        else:
            shard.assign(edit.ids, edit.values, self.now)
        shard.busy = perf_counter() - began
        return evicted


def _without(push: Push, unwanted: Array) -> Push:
    values, ids = push
    is_kept = ~np.isin(ids, unwanted)
    return values[is_kept], ids[is_kept]
