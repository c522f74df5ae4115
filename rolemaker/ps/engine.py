"""What one server does with its clients' operations, and when. It does not communicate."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps import checkpoint, checkpoint_folder
from rolemaker.ps.optimizers import Update
from rolemaker.ps.shards import DenseShard, Push, Shard, SparseShard
from rolemaker.ps.tables import Sparse, Table, spec_of

_MOST_HELD = 8  # of one worker's pushes to a table in one step, before they are added up
_SAVING = ("freeze", "catch_up", "caught_up", "write", "thaw")


class Op(NamedTuple):
    """One operation. Every server gets the same sequence from a client, apart from saving."""

    kind: str  # hello, push, pull, step, sync, synced, progress, close, or one of _SAVING
    table: str = ""
    detail: Any = 0  # for a sparse push or pull, how many ids come with it; for close, the failure


@dataclass
class ServerStats:
    """What one server saw. ``serve`` returns it."""

    steps: int = 0
    """The steps that were completed, restored ones included."""
    requests: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    staleness: Counter[int] = field(default_factory=Counter)
    """How many pulls were so many steps ahead of the slowest worker."""
    push_staleness: Counter[int] = field(default_factory=Counter)
    """How many updates had each ``Update.staleness``."""
    waited: dict[int, float] = field(default_factory=dict)
    """By world rank, the seconds for which a client's requests were held back for others."""
    rows: dict[str, int] = field(default_factory=dict)
    """The rows of each sparse table on this server."""


class Engine:
    """Clients are known by world rank. ``perform`` an op only once the engine ``allows`` it."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        clients: Collection[int],
        place: tuple[int, int],
        staleness: int | None = 0,
        combine: str = "sum",
        restore: str | os.PathLike[str] | None = None,
        all_gather: checkpoint_folder.AllGather = lambda item: [item],
    ) -> None:
        """``all_gather`` is among the servers, who use it to restore the same checkpoint."""
        _check(tables, staleness, combine)
        self._folder = None if restore is None else Path(restore).expanduser().absolute()
        self.shards, manifest = checkpoint_folder.restore(
            self._folder, lambda: _new_shards(tables, place), all_gather, is_first=place[0] == 0
        )
        self.stats = ServerStats(waited=dict.fromkeys(clients, 0.0))
        self.open = set(clients)
        self.failures: dict[int, str] = {}  # workers that left in mid-step, and never end it
        self._server = place[0]
        self._staleness, self._combine = staleness, combine
        self._step = manifest.step if manifest else 0
        self._restored = manifest.summary() if manifest else "no checkpoint"
        self._unheard = set(clients)  # nothing happens until it is known who the workers are
        self._workers = 0
        self._clocks: dict[int, int] = {}  # the steps ended by each open worker
        self._syncing: set[int] = set()
        self._syncs: Counter[int] = Counter()
        self._sync_rounds = 0
        self._held: dict[str, dict[int, list[Push]]] = {}  # until a synchronous step ends
        self._pulled_at: dict[tuple[int, str], int] = {}
        self._performed = dict.fromkeys(clients, 0)
        self._saver: int | None = None
        self._cut: Mapping[int, int] = {}  # while saving, how many ops of each client may be done

    def allows(self, client: int, op: Op) -> bool:
        kind = op.kind
        if client in self._unheard or kind == "thaw":
            return True
        if self._unheard:
            return False
        if self._saver is not None:
            if client == self._saver:
                return kind != "caught_up" or self._performed == self._cut
            if kind in _SAVING or self._performed[client] >= self._cut[client]:
                return False
        if kind == "synced":
            return client not in self._syncing
        return not self._is_ahead(client, op, self._step)

    def _is_ahead(self, client: int, op: Op, step: int) -> bool:
        return (
            self._staleness is not None
            and op.kind not in ("sync", "progress", "close")
            and self._clocks.get(client, step) - step > self._staleness
        )

    def holding_up(self, client: int, op: Op) -> set[int]:
        """Those that must move before an op which is not allowed can be."""
        if self._unheard:
            return set(self._unheard)
        if op.kind == "synced":
            return self._clocks.keys() - self._syncing
        return {other for other, step in self._clocks.items() if self._is_ahead(client, op, step)}

    def perform(self, client: int, op: Op, arrays: Sequence[Array]) -> Any:
        self._performed[client] += op.kind not in _SAVING
        return getattr(self, f"_{op.kind}_op")(client, op, arrays)

    def settle(self) -> None:
        """Use a quiet moment for the updates that were put off."""
        for shard in self.shards.values():
            if isinstance(shard, DenseShard):
                shard.settle()

    def _hello_op(self, client: int, op: Op, _: object) -> Any:
        self._unheard.remove(client)
        if not op.detail["readonly"]:
            self._clocks[client] = self._step
            self._workers += 1
        forms = {name: spec_of(shard.table) for name, shard in self.shards.items()}
        options = {
            "staleness": self._staleness,
            "combine": self._combine,
            "restore": self._folder is not None,
        }
        origin = {"folder": self._folder, "restored": self._restored}
        return {"forms": forms, "step": self._step, "options": options, **origin}

    def _pull_op(self, client: int, op: Op, arrays: Sequence[Array]) -> Iterable[Array]:
        shard = self.shards[op.table]
        self._pulled_at[client, op.table] = shard.updates
        if client in self._clocks:
            self.stats.staleness[self._clocks[client] - self._step] += 1
        return shard.pull(arrays)

    def _push_op(self, client: int, op: Op, arrays: Sequence[Array]) -> None:
        shard = self.shards[op.table]
        if self._staleness == 0:
            held = self._held.setdefault(op.table, {}).setdefault(client, [])
            held.append(arrays)
            if len(held) >= (_MOST_HELD if isinstance(shard, SparseShard) else 2):
                held[:] = [shard.merged(held)]
        else:
            missed = shard.updates - self._pulled_at.get((client, op.table), shard.updates)
            self._apply(shard, [arrays], self._clocks[client], missed)

    def _apply(self, shard: Shard, pushes: Sequence[Push], step: int, staleness: int) -> None:
        shard.updates += 1
        self.stats.push_staleness[staleness] += 1
        weight = 1 / self._workers if self._combine == "mean" else 1
        shard.apply(shard.merged(pushes), weight, Update(step, shard.updates, staleness))

    def _step_op(self, client: int, *_: object) -> None:
        self._clocks[client] += 1
        self._advance()

    def _sync_op(self, client: int, *_: object) -> None:
        self._syncs[client] += 1
        is_late_reader = client not in self._clocks and self._syncs[client] <= self._sync_rounds
        if not is_late_reader:
            self._syncing.add(client)
        self._advance()

    def _synced_op(self, client: int, *_: object) -> int:
        return self._clocks.get(client, self._step)

    def _progress_op(self, *_: object) -> tuple[int, bool]:
        return self._step, not self.open.isdisjoint(self._clocks)

    def _close_op(self, client: int, op: Op, _: object) -> None:
        self.open.remove(client)
        if client == self._saver:
            self._saver = None
        if op.detail and (client in self._clocks or client in self._unheard):
            # Going on without it would train, and save, a model that lacks its share.
            self.failures[client] = op.detail
            return
        self._unheard.discard(client)
        self.stats.steps = max(self.stats.steps, self._clocks.pop(client, self._step))
        if not self._unheard:
            self._advance()

    def _advance(self) -> None:
        """Workers that have left or are in ``sync`` hold nobody up."""
        running = [clock for client, clock in self._clocks.items() if client not in self._syncing]
        if running and min(running) <= self._step:
            return
        for name, held in self._held.items():  # in the order of ranks, so the bits never vary
            pushes = [push for client in sorted(held) for push in held[client]]
            self._apply(self.shards[name], pushes, self._step, 0)
        self._held.clear()
        if running:
            self._step = min(running)
        else:
            self._step = max(self._step, self.stats.steps, *self._clocks.values())
            self._clocks = dict.fromkeys(self._clocks, self._step)
            self._sync_rounds += bool(self._syncing & self._clocks.keys())
            self._syncing.clear()

    # Saving, and a read-only client's pulls. Servers get the clients' ops in different orders, so
    # the client freezes them all, then has each catch up with the furthest, for every client.

    def _freeze_op(self, client: int, *_: object) -> dict[int, int]:
        self._saver, self._cut = client, dict(self._performed)
        return dict(self._cut)

    def _catch_up_op(self, client: int, op: Op, _: object) -> None:
        self._cut = op.detail

    def _caught_up_op(self, *_: object) -> None:
        """Nothing to do: ``allows`` held this op until every client had caught up."""

    def _write_op(self, client: int, op: Op, _: object) -> Any:
        try:
            part = checkpoint.write_part(
                op.detail["folder"], op.detail["token"], self._server, self.shards
            )
        except OSError as error:
            return error
        updates = {name: shard.updates for name, shard in self.shards.items()}
        return {"step": self._step, "updates": updates, "part": part}

    def _thaw_op(self, client: int, *_: object) -> None:
        if client == self._saver:
            self._saver = None

    def final_stats(self) -> ServerStats:
        if self.failures:
            self.stats.steps = self._step
        for name, shard in self.shards.items():
            if isinstance(shard, SparseShard):
                self.stats.rows[name] = shard.index.size
        return self.stats


def _new_shards(tables: Mapping[str, Table], place: tuple[int, int]) -> dict[str, Shard]:
    return {
        name: (SparseShard if isinstance(table, Sparse) else DenseShard)(name, table, *place)
        for name, table in tables.items()
    }


def _check(tables: Mapping[str, Table], staleness: object, combine: object) -> None:
    is_named = isinstance(tables, Mapping) and all(isinstance(name, str) for name in tables)
    if not (is_named and tables and all(isinstance(table, Table) for table in tables.values())):
        raise ConfigError(f"tables is {tables!r:.80}. Give a dict such as {{'w': ps.Dense(10)}}.")
    if staleness is not None and not (
        hasattr(staleness, "__index__") and staleness.__index__() >= 0
    ):
        raise ConfigError(f"staleness is {staleness!r}. Give 0, a number of steps, or None.")
    if combine not in ("sum", "mean"):
        raise ConfigError(f"combine is {combine!r}. Use 'sum' or 'mean'.")
    if combine == "mean" and any(table.dtype.kind != "f" for table in tables.values()):
        raise ConfigError("A table of integers cannot take a mean. Use combine='sum', or floats.")
