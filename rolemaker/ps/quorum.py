"""Backup workers: a synchronous step that closes with the first few.

Servers hear the workers in different orders. So the first server, the leader, decides when each
step closes and who was late, and the others follow its decisions.
"""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rolemaker.ps.engine import Arrays, Engine
from rolemaker.ps.start import Options, Start


class Decision(NamedTuple):
    """The close of a step, or of a ``sync``."""

    step: int  # the one that begins
    ends_sync: bool
    late: frozenset[int]  # their pushes are dropped
    positions: dict[int, int]  # by client, how many of its ops a follower must first perform


class QuorumEngine(Engine):
    def __init__(
        self,
        start: Start,
        options: Options,
        clients: Collection[int],
        expendable: Mapping[int, bool] | None = None,
    ) -> None:
        super().__init__(start, options, clients, expendable)
        self.is_leader = start.server == 0
        self.decisions: deque[Decision] = deque()  # the leader's to send, or a follower's to apply
        self._quorum = options.quorum or 0
        self._ended: set[int] = set()  # the workers that have ended the present step
        self._push_counts: Counter[int] = Counter()  # in the present step, by worker

    def jump(self, client: int, step: int) -> None:
        """Move a late worker's clock forward to ``step``, which each of its requests carries."""
        if step > self._clocks.get(client, step):
            self._clocks[client] = step

    def _push(self, client: int, entries: Any, arrays: Arrays) -> None:
        if self._clocks[client] < self.step:
            self._workers[client].dropped += 1
        else:
            self._push_counts[client] += 1
            super()._push(client, entries, arrays)

    def _end_step(self, client: int) -> None:
        if self._clocks[client] == self.step:
            self._ended.add(client)
        super()._end_step(client)

    def _at_work(self) -> set[int]:
        return self._clocks.keys() - self._ended - self._syncing

    def _can_spare(self, client: int) -> bool:
        """While enough others remain, a worker that has failed is only late for its step."""
        has_enough = len(self._workers.keys() - self._failed) >= self._quorum
        return (client in self._clocks and has_enough) or super()._can_spare(client)

    def _drop_pushes(self, clients: Collection[int]) -> None:
        for client in clients:
            self._workers[client].dropped += self._push_counts.pop(client, 0)
        super()._drop_pushes(clients)

    def _advance(self) -> None:
        if not self.is_leader:
            self.follow()
            return
        late = frozenset(self._at_work())
        if late and len(self._ended) < self._quorum:
            return
        ends_sync = self._clocks.keys() <= self._syncing
        editors = {edit.client for edit in self.shards.edits}  # an edit is never dropped
        counted = (self._workers.keys() - late) | self._syncing | editors
        positions = {client: self._performed[client] for client in counted}
        self.decisions.append(Decision(self.step + bool(self._ended), ends_sync, late, positions))
        self._carry_out(self.decisions[-1])

    def follow(self) -> None:
        """Carry out the leader's decisions whose ops have all been performed."""
        while self.decisions and all(
            self._performed[client] >= position or client not in self.open
            for client, position in self.decisions[0].positions.items()
        ):
            self._carry_out(self.decisions.popleft())

    def _carry_out(self, decision: Decision) -> None:
        self._drop_pushes(decision.late)
        self._push_counts.clear()
        self._ended.clear()
        self._begin_step(decision.step, decision.ends_sync, decision.positions)
