"""Deciding when a server may perform each client's op, and performing it. No communication."""

import copy
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rolemaker.collectives.buffers import Array
from rolemaker.ps import checkpoint
from rolemaker.ps.shards import Edit
from rolemaker.ps.sparse import SparseShard
from rolemaker.ps.start import Options, Start
from rolemaker.ps.stats import ServerStats, WorkerStats
from rolemaker.ps.tables import spec_of

Op = tuple[str, Any]  # a kind, and its detail
Arrays = Sequence[Array]  # all the arrays of the op's request

# The ops of a freeze, for saving and for a read-only client's pulls. Servers get the clients' ops
# in different orders. So the client freezes them all, and then has each catch up to a common *cut*:
# a count of ops for every client.
_FREEZING = frozenset(("freeze", "catch_up", "caught_up", "write", "thaw"))
# Every server gets the same sequence of ops from a client, apart from these.
_UNCOUNTED = _FREEZING | {"items"}
_TRAINING = frozenset(("push", "step", "pull"))
_NEVER_AHEAD = frozenset(("sync", "progress", "stats", "close"))
# Stands for a failed client's count of ops, which may differ between servers. Once one server puts
# this in a cut, every server must get past the failure.
_ALL_OPS = 2**62


def furthest(marks: Sequence[Mapping[int, int]]) -> dict[int, int]:
    """The cut that has, for each client, the highest of the servers' ``marks``."""
    return {client: max(mark[client] for mark in marks) for client in marks[0]}


class Engine:
    """Clients are known by world rank."""

    def __init__(
        self,
        start: Start,
        options: Options,
        clients: Collection[int],
        expendable: Mapping[int, bool] | None = None,
    ) -> None:
        """Training goes on if an ``expendable`` client fails.

        Each maps to whether its role makes it a worker, which all servers know even if its hello
        reaches only some.
        """
        self._expendable = expendable or {}
        self._failed: set[int] = set()
        self.shards, self.step = start.shards, start.step
        self.stats = ServerStats(waited=dict.fromkeys(clients, 0.0))
        self.computing = dict.fromkeys(clients, 0.0)  # as each has last reported it
        self.open = set(clients)
        self.failures: dict[int, str] = {}  # workers that left in mid-step, and never end it
        # Set when an op that had to wait may now be allowed. The server's loop clears it.
        self.has_changed = False
        self._start, self._options = start, options
        self._staleness = math.inf if options.staleness is None else options.staleness
        self._unheard = set(clients)  # nothing happens until it is known who the workers are
        self._workers: dict[int, WorkerStats] = {}
        self._clocks: dict[int, int] = {}  # the steps ended by each open worker
        self._syncing: set[int] = set()
        self._syncs: Counter[int] = Counter()
        self._sync_rounds = 0
        self._performed = dict.fromkeys(clients, 0)
        self._freezer: int | None = None
        self._cut: Mapping[int, int] = {}  # in a freeze, how many ops of each client may be done
        self.stop_cut: Mapping[int, int] | None = None  # the same, during ``save_on_stop``
        self._writing = 0.0
        # How many steps and syncs have closed. With a quorum, a freeze brings each follower up to
        # its leader's count.
        self.closings = 0

    def allows(self, client: int, op: Op) -> bool:
        kind = op[0]
        cut = self.stop_cut
        if cut and kind not in _UNCOUNTED and self._performed[client] >= cut[client]:
            return False
        if self._unheard:
            return client in self._unheard or kind == "thaw"
        if self._freezer is not None and kind != "items":
            if client == self._freezer or kind == "thaw":
                return kind != "caught_up" or self.has_reached(self._cut, op[1] or 0)
            if self._performed[client] >= self._cut[client]:
                return False
            if kind in _FREEZING:
                # This client has later ops inside the cut, so it has given up on this freeze.
                # Let the freeze pass, to no effect, or the cut could never be reached.
                return kind == "freeze"
        if kind == "synced":
            return client not in self._syncing
        return kind == "thaw" or not self._is_ahead(client, kind, self.step)

    def has_reached(self, cut: Mapping[int, int], closings: int) -> bool:
        performed = self._performed
        return self.closings >= closings and all(performed[each] >= cut[each] for each in cut)

    def marks(self) -> dict[int, int]:
        """How many ops of each client are done."""
        return dict(self._performed)

    @property
    def has_trained(self) -> bool:
        return self.step > self._start.step or bool(self.shards.push_staleness)

    @property
    def has_lost_every_worker(self) -> bool:
        return bool(self._workers) and self._failed >= self._workers.keys()

    def _is_ahead(self, client: int, kind: str, step: int) -> bool:
        return self._clocks.get(client, step) - step > self._staleness and kind not in _NEVER_AHEAD

    def holding_up(self, client: int, kind: str) -> set[int]:
        """The clients that an op of this ``kind``, which is not yet allowed, is waiting for."""
        if self._unheard:
            return set(self._unheard)
        if kind == "synced":
            return self._clocks.keys() - self._syncing
        return {other for other, step in self._clocks.items() if self._is_ahead(client, kind, step)}

    def perform(self, client: int, ops: Sequence[Op], arrays: Arrays) -> tuple[int, Any]:
        """Perform the ops while ``allows`` permits. Returns how many, and the last one's result."""
        done, result = 0, None
        is_usual = self._freezer is None and not (self._unheard or self.stop_cut)
        for kind, detail in ops:
            if is_usual and kind in _TRAINING:
                if self._clocks.get(client, 0) - self.step > self._staleness:
                    break
            elif self.allows(client, (kind, detail)):
                self.has_changed = True
            else:
                break
            self._performed[client] += kind not in _UNCOUNTED
            done, result = done + 1, None
            match kind:
                case "push":
                    self._push(client, detail, arrays)
                case "step":
                    self._end_step(client)
                case "pull":
                    result = self._pull(client, detail, arrays)
                case _:
                    result = self._perform_other(client, kind, detail, arrays)
        return done, result

    def _perform_other(self, client: int, kind: str, detail: Any, arrays: Arrays) -> Any:
        match kind:
            case "hello":
                return self._hello(client, detail["readonly"])
            case "edit":
                name, *places = detail
                given = [None if at is None else arrays[at] for at in places]
                return self._edit(client, name, *given)
            case "evict":
                name, unused_for = detail
                return self._edit(client, name, None, None, self.shards.now - unused_for)
            case "items":
                return self._items(*detail)
            case "sync":
                self._sync(client)
            case "synced":  # ``allows`` held this op until every worker had come
                return self._clocks.get(client, self.step)
            case "progress":
                return not self.open.isdisjoint(self._clocks)
            case "stats":
                return self.snapshot()
            case "close":
                self._close(client, detail)
            case "freeze" if self._freezer in (None, client):
                self._freezer, self._cut = client, dict(self._performed)
                return dict(self._cut)
            case "catch_up":
                self._cut = detail
            case "caught_up":  # ``allows`` held this op until every client had caught up
                return self.closings, self.marks()
            case "write":
                return self.write(*detail)
            case "thaw" if client == self._freezer:
                self._freezer = None
        return None

    def _hello(self, client: int, is_readonly: bool) -> dict[str, Any]:
        self._admit(client, not is_readonly)
        tables = {name: shard.table for name, shard in self.shards.by_name.items()}
        return {
            "tables": {name: (spec_of(table), table.wire) for name, table in tables.items()},
            "step": self.step,
            "options": self._options.summary(),
            "folder": self._start.folder,
            "restored": self._start.origin,
        }

    def _admit(self, client: int, is_worker: bool) -> None:
        self._unheard.remove(client)
        if is_worker:
            self._clocks[client], self._workers[client] = self.step, WorkerStats()
            if self._options.combine == "mean":
                self.shards.weight = 1 / min(len(self._workers), self._options.quorum or 2**63)

    # Tables

    def _pull(self, client: int, detail: Any, arrays: Arrays) -> list[Array]:
        """``detail["recvbufs"]``, added by the ``Inbox``, says where in the arena to write rows."""
        entries, creates, recvbufs = detail["entries"], detail["creates"], detail.get("recvbufs")
        if (clock := self._clocks.get(client)) is not None:
            self.stats.staleness[clock - self.step if clock > self.step else 0] += len(entries)
        return self.shards.pull(client, entries, arrays, creates and clock is not None, recvbufs)

    def _push(self, client: int, entries: Any, arrays: Arrays) -> None:
        step = None if self._staleness == 0 else self._clocks[client]
        self.shards.push(client, entries, arrays, step)

    def _edit(self, client: int, *fields: Any) -> int:
        """In a synchronous step, hold the edit, or it would race with other workers' pulls."""
        is_held = self._staleness == 0 and len(self._workers) > 1
        return self.shards.edit(Edit(client, self._performed[client], *fields), is_held)

    def _items(self, name: str, start: int) -> Any:
        shard = self.shards.by_name[name]
        assert isinstance(shard, SparseShard)
        return shard.items(start)

    # Steps

    def _end_step(self, client: int) -> None:
        clock = self._clocks[client] = self._clocks[client] + 1
        self._workers[client].iterations += 1
        if self._staleness != 0 and clock > self.shards.now:
            self.shards.now = clock
        self._advance()

    def _sync(self, client: int) -> None:
        self._syncs[client] += 1
        is_late_reader = client not in self._clocks and self._syncs[client] <= self._sync_rounds
        if not is_late_reader:
            self._syncing.add(client)
        self._advance()

    def _close(self, client: int, failure: str | None) -> None:
        self.open.remove(client)
        if client == self._freezer:
            self._freezer = None
        if failure:
            self._performed[client] = _ALL_OPS
            self._failed.add(client)
            if client in self._unheard and client in self._expendable:
                self._admit(client, is_worker=self._expendable[client])
            if (client in self._clocks or client in self._unheard) and not self._can_spare(client):
                # Going on without it would train, and save, a model that lacks its share.
                self.failures[client] = failure
                return
            if self._clocks.get(client) == self.step:  # in mid-step, so it may have pushed a part
                self._drop_pushes([client])
        self._unheard.discard(client)
        if client in self._clocks:
            self._workers[client].step = self._clocks.pop(client)
        if not self._unheard:
            self._advance()

    def _can_spare(self, client: int) -> bool:
        return client in self._expendable

    def _drop_pushes(self, clients: Collection[int]) -> None:
        self.shards.drop_held(clients)

    def close_steps_before(self, step: int) -> None:
        """Advance to ``step``, which another server has already reached.

        That server may have got a failed worker's last request, which never came here.
        """
        if self._staleness == 0 and self.step < step:
            self._begin_step(step)

    def _advance(self) -> None:
        """Close the step if every worker has ended it.

        Those gone or in ``sync`` are not awaited.
        """
        running: Collection[int] = self._clocks.values()
        if self._syncing:
            running = [clock for each, clock in self._clocks.items() if each not in self._syncing]
        if not running:
            self._begin_step(self._furthest(), ends_sync=True)
        elif (slowest := min(running)) > self.step:
            self._begin_step(slowest)

    def _furthest(self) -> int:
        closed = (worker.step for worker in self._workers.values())
        return max([self.step, *closed, *self._clocks.values()])

    def _begin_step(
        self, step: int, ends_sync: bool = False, positions: Mapping[int, int] | None = None
    ) -> None:
        """The step begins even if an optimizer raises, since a client that is alone may go on."""
        ended, self.step, self.has_changed = self.step, step, True
        self.closings += 1
        if ends_sync:
            self._clocks = dict.fromkeys(self._clocks, step)
            self._sync_rounds += bool(self._syncing & self._clocks.keys())
            self._syncing.clear()
        try:
            self.shards.release(ended, positions)
        finally:
            self.shards.now = max(step, self.shards.now)

    def write(self, folder: str, token: str) -> Any:
        self.shards.settle()
        began, shards = time.perf_counter(), self.shards.by_name
        try:
            return self.step, checkpoint.write_part(Path(folder), token, self._start.server, shards)
        except OSError as error:
            return error
        finally:
            self._writing += time.perf_counter() - began

    # Measurements

    def busy(self) -> float:
        return self.shards.busy() + self._writing

    def snapshot(self) -> ServerStats:
        stats, furthest = copy.deepcopy(self.stats), self._furthest()
        stats.steps, stats.busy = self.step, self.busy()
        stats.push_staleness = self.shards.push_staleness.copy()
        for rank, worker in sorted(self._workers.items()):
            step = self._clocks.get(rank, worker.step)
            stats.workers[rank] = dataclasses.replace(
                worker, step=step, lag=furthest - step, computing=self.computing[rank]
            )
            stats.dropped += worker.dropped
        for name, shard in self.shards.by_name.items():
            stats.tables[name] = shard.stats()
            if isinstance(shard, SparseShard):
                stats.rows[name] = stats.tables[name].rows
        return stats
