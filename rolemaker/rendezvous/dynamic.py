"""Membership that changes, over any store that can compare-and-set.

One record holds the current generation, and members change it by compare-and-set. Each member also
rewrites a heartbeat key of its own. An observer measures another's silence by counting its own
heartbeats. So clocks need not agree, and nobody is taken for dead because the observer was
suspended, or had to wait for the store.
"""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rolemaker._util.polling import polls
from rolemaker._util.wording import listed
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.net import network
from rolemaker.rendezvous.embedded import hosting_hint, is_hosting
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo, job_prefix, note_request
from rolemaker.rendezvous.parameters import (
    RendezvousParameters,
    join_timeout,
    roster,
)
from rolemaker.roles.roster import this_process
from rolemaker.store.base import PrefixStore, Store
from rolemaker.store.errors import RendezvousClosedError, RendezvousTimeoutError
from rolemaker.store.records import decode, encode

_POLL = 0.03
_MEMBER = {"id": str, "who": str, "host": str, "rank": int | None, "range": list, "run": int}


class _Heartbeat(NamedTuple):
    """What an observer last saw of a member."""

    value: bytes | None
    since: int  # the observer's own count of beats when it first saw that value
    has_moved: bool


@dataclass
class _Record:
    generation: int = 0
    stage: str = "forming"  # then "running"; "closed" at the end of a run
    members: list[dict[str, Any]] = field(default_factory=list)  # by rank, once running
    # The ids of the last generation's members, whose places are kept for them.
    expected: list[str] = field(default_factory=list)
    error: str = ""

    @classmethod
    def parse(cls, data: bytes) -> "_Record":
        fields = {"generation": int, "stage": str, "members": list, "expected": list, "error": str}
        value = decode(data, **fields)
        value["members"] = [decode(encode(member), **_MEMBER) for member in value["members"]]
        return cls(**{name: value[name] for name in fields})

    @property
    def ids(self) -> list[str]:
        return [member["id"] for member in self.members]

    def reopened(self, lost: Collection[str] = ()) -> "_Record":
        staying = [i for i in self.ids if i not in lost] if self.stage == "running" else []
        return _Record(self.generation + 1, expected=staying)


class DynamicRendezvous(RendezvousHandler):
    def __init__(self, store: Store, params: RendezvousParameters, runs: int = 0) -> None:
        if isinstance(params.rank, range):
            raise ConfigError("A range of ranks needs static membership. Give one rank, or none.")
        self._whole_store, self._store = store, PrefixStore(store, job_prefix(params.run_id))
        self._params, self._rank = params, params.rank
        note_request(self, params.backend, params.run_id)
        self._is_closed = False
        self._interval = params.get_as_seconds("keep_alive_interval", 2)
        self._most_missed = params.get_as_seconds("keep_alive_max_attempt", 5)
        self._last_call = params.get_as_seconds("last_call_timeout", 5)
        self._id = os.urandom(8).hex()
        self._joined = _Record(generation=-1)
        self._next_run = runs  # the restart count that this member would give a new generation
        self._beats: dict[str, _Heartbeat] = {}
        self._own_beats = 0
        self._stopping = threading.Event()
        self._heart = threading.Thread(
            target=self._keep_beating, name="rolemaker-heart", daemon=True
        )
        self._heart.start()

    def next_rendezvous(self) -> RendezvousInfo:
        if self._is_closed:
            raise RendezvousClosedError("This handler has closed the run. Make a new one.")
        self._beats.clear()
        seen, changed_at, is_stale = b"", 0.0, self._joined.generation < 0
        for _ in polls(join_timeout(self._params), longest_pause=_POLL):
            while True:  # until the record is as this member would have it
                self._beat()
                data = self._store.get("record")
                record = _Record.parse(data) if data else _Record(generation=-1, stage="closed")
                if data != seen:
                    seen, changed_at = data or b"", time.monotonic()
                if record.stage == "running" and self._id in record.ids and record != self._joined:
                    return self._enter(record)
                if record.stage == "closed" and not is_stale:
                    kind = RendezvousError if record.error else RendezvousClosedError
                    raise kind(record.error or "The job has ended without this member.")
                is_stale = is_stale and record.stage == "closed"  # closed by an earlier run
                wanted = self._advance(record, time.monotonic() - changed_at)
                if wanted == record:
                    break
                self._replace(data, wanted)
            time.sleep(_POLL * len(record.members) / 8)  # each poll reads every member's heartbeat
        absence = self._absence(record)
        if is_hosting(self._params) and self._id in record.ids:  # the store ends with this member
            self._replace(data, _Record(record.generation, "closed", error=absence))
        raise RendezvousTimeoutError(absence)

    def _replace(self, data: bytes | None, record: _Record) -> None:
        """Store ``record``, unless another member has changed it since it was ``data``."""
        self._store.compare_set("record", data, encode(dataclasses.asdict(record)))

    def _advance(self, record: _Record, quiet_time: float) -> _Record:
        """The record as this member wants it next. ``quiet_time`` is how long it is unchanged."""
        params = self._params
        if record.stage == "closed":
            return record.reopened()
        if record.stage == "running":
            lost = list(filter(self._is_dead, record.ids))
            return record.reopened(lost) if self._may_reopen(record) else record
        members = [member for member in record.members if not self._is_dead(member["id"])]
        awaited = [i for i in record.expected if i not in record.ids and not self._is_dead(i)]
        if self._id not in record.ids:
            if rival := self._rival(members):
                if not self._is_alive(rival["id"]):
                    return record  # the rival may be left over from an earlier run
                if self._gives_way_to(rival):
                    return record
                if self._id in awaited or not record.expected:
                    return _Record(record.generation, "closed", error=self._conflict(rival))
                raise RendezvousError(self._conflict(rival))
            if self._id in awaited or len(members) + len(awaited) < params.max_nodes:
                members.append(self._claim())
        elif len(members) >= params.min_nodes and not awaited:
            # After a restart there is no last call, since a latecomer can cause another restart.
            has_survivors = any(member["id"] in record.expected for member in members)
            is_due = (
                len(members) == params.max_nodes or has_survivors or quiet_time >= self._last_call
            )
            # A requested rank that does not fit the size means that more members are to come,
            # unless the job is going on without a lost one.
            has_gap = any((member["rank"] or 0) >= len(members) for member in members)
            is_due = is_due and (has_survivors or not has_gap or params.get("any_rank"))
            # A list, not a generator, so that every member's heartbeat is read in this poll.
            if is_due and all([self._is_alive(member["id"]) for member in members]):  # noqa: C419
                return _Record(record.generation, "running", _ranked(members, record.expected))
        return dataclasses.replace(record, members=members)

    def _may_reopen(self, record: _Record) -> bool:
        if self._id in record.ids:
            return True
        if rival := self._rival(record.members):
            if self._is_alive(rival["id"]) and not self._gives_way_to(rival):
                raise RendezvousError(self._conflict(rival))
            return self._is_dead(rival["id"])
        return len(record.members) < self._params.max_nodes or any(map(self._is_dead, record.ids))

    def _gives_way_to(self, rival: dict[str, Any]) -> bool:
        """Give up the requested rank, if ``any_rank`` allows that and the rival's size agrees."""
        if self._params.get("any_rank") and rival["range"] == self._claim()["range"]:
            self._rank = None
            return True
        return False

    def _claim(self) -> dict[str, Any]:
        params = self._params
        return {
            "id": self._id,
            "who": this_process(params.local_addr),
            "host": network.host_key(),
            "rank": self._rank,
            "range": [params.min_nodes, params.max_nodes],
            "run": self._next_run,
        }

    def _rival(self, members: list[dict[str, Any]]) -> dict[str, Any] | None:
        """A member that conflicts with this one: it asks for another size, or for the same rank."""
        own = self._claim()
        for member in members:
            has_same_rank = own["rank"] is not None and member["rank"] == own["rank"]
            if has_same_rank or member["range"] != own["range"]:
                return member
        return None

    def _conflict(self, rival: dict[str, Any]) -> str:
        rows = (
            f"  {claim['who']}: rank {'any' if claim['rank'] is None else claim['rank']}, "
            f"in a job of {':'.join(map(str, claim['range']))}\n"
            for claim in (rival, self._claim())
        )
        return (
            f"Two claims conflict:\n{''.join(rows)}Give all the same size, and each its own rank."
        )

    def _absence(self, record: _Record) -> str:
        params = self._params
        here = listed(member["who"] for member in record.members)
        if self._id not in record.ids:
            return f"The job {params.run_id!r} stayed full ({here}). Raise its maximum size."
        ranks = {member["rank"] for member in record.members}
        missing = [rank for rank in range(params.min_nodes) if rank not in ranks]
        named = f"{roster(params).name(*missing)} did not come. " if None not in ranks else ""
        return (
            f"The job {params.run_id!r} did not assemble in time: {named}It needs "
            f"{params.min_nodes} members and has {len(record.members)} ({here}). Start the rest "
            "with the same rendezvous and job id, or raise join_timeout."
        ) + hosting_hint(params)

    def _enter(self, record: _Record) -> RendezvousInfo:
        self._joined = record
        restarts = max(member["run"] for member in record.members)
        self._next_run = restarts + 1
        return RendezvousInfo(
            record.ids.index(self._id),
            len(record.members),
            PrefixStore(self._store, f"{record.generation}-{record.ids[0]}"),
            record.generation,
            restarts,
            len({member["host"] for member in record.members}) == 1,
        )

    def has_changed(self) -> bool:
        data, ids = self._store.get("record"), self._joined.ids
        record = _Record.parse(data) if data else None
        if record is None or not (record == self._joined or self._id in record.expected):
            return record is None or record.stage != "closed"
        # Each member watches one neighbour, so the store's load grows only linearly.
        # The watch goes on after a change, since the members need not meet again at once.
        ids = record.expected or ids
        neighbour = ids[ids.index(self._id) - 1]
        if not self._is_dead(neighbour):
            return record != self._joined
        rest = dataclasses.replace(record, expected=[each for each in ids if each != neighbour])
        self._replace(data, rest if record.expected else record.reopened([neighbour]))
        return True

    def lost_ranks(self) -> list[int]:
        record = self._record()
        kept = record.ids + record.expected
        return [rank for rank, member in enumerate(self._joined.ids) if member not in kept]

    def num_nodes_waiting(self) -> int:
        record = self._record()
        return len(set(record.ids) - {self._id}) if record.stage == "forming" else 0

    def is_closed(self) -> bool:
        if self._is_closed or self._stopping.is_set():
            return True
        # Before this member has joined, a closed record may be an earlier run's.
        return self._joined.generation >= 0 and self._record().stage == "closed"

    def _record(self) -> _Record:
        data = self._store.get("record")
        return _Record.parse(data) if data else self._joined

    def set_closed(self) -> None:
        self._is_closed = True
        data = self._store.get("record")
        if data and _Record.parse(data).generation <= self._joined.generation + 1:
            record = _Record.parse(data)
            if self._id in record.ids + record.expected:  # not a later run under the same id
                self._replace(data, _Record(record.generation, "closed"))

    def shutdown(self) -> bool:
        if not self._stopping.is_set():
            self._stopping.set()
            self._heart.join()
            with contextlib.suppress(RendezvousError):
                self._store.set(f"beats/{self._id}", b"left")
            self._whole_store.close()
        return True

    def _beat(self) -> None:
        self._store.set(f"beats/{self._id}", b"%d" % time.monotonic_ns())

    def _keep_beating(self) -> None:
        while not self._stopping.wait(self._interval):
            with contextlib.suppress(RendezvousError):  # the main thread will get it too
                self._beat()
            self._own_beats += 1

    def _read_heartbeat(self, member: str) -> _Heartbeat:
        value = self._store.get(f"beats/{member}")
        known = self._beats.get(member)
        if known is None or known.value != value:
            known = self._beats[member] = _Heartbeat(value, self._own_beats, known is not None)
        return known

    def _is_alive(self, member: str) -> bool:
        """Whether it is certainly alive: its heartbeat was seen to change, and has not stopped."""
        return member == self._id or (
            self._read_heartbeat(member).has_moved and not self._is_dead(member)
        )

    def _is_dead(self, member: str) -> bool:
        value, since, _ = self._read_heartbeat(member)
        return member != self._id and (
            value == b"left" or self._own_beats - since > self._most_missed
        )


def _ranked(members: list[dict[str, Any]], before: list[str]) -> list[dict[str, Any]]:
    """The members in rank order. Each gets the rank that it asked for, where the size allows. The
    others keep their order, survivors first."""
    order = {member: at for at, member in enumerate(before)}
    rest = [member for member in members if member["rank"] is None]
    rest.sort(key=lambda member: order.get(member["id"], len(order)))
    stated = {m["rank"]: m for m in members if m["rank"] is not None}
    if any(rank >= len(members) for rank in stated):
        return [stated[rank] for rank in sorted(stated)] + rest
    others = iter(rest)
    return [stated.get(rank) or next(others) for rank in range(len(members))]
