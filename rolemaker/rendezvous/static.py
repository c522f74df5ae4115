"""Membership of a fixed size, over any store. Each member's cost does not grow with the size.

A leader opens a *round* under a fresh random name. Each member adds a *claim* to it, which says who
it is and which ranks it accepts, and the leader answers each claim with a rank. Because the name is
new, nothing that an earlier job left in the store is ever taken for an answer.
"""

import itertools
import os
import time
from typing import Any

from rolemaker._util.polling import polls
from rolemaker.errors import RendezvousError
from rolemaker.net import network
from rolemaker.rendezvous.embedded import hosting_hint
from rolemaker.rendezvous.handler import RendezvousHandler, RendezvousInfo, job_prefix, note_request
from rolemaker.rendezvous.parameters import (
    RendezvousParameters,
    join_timeout,
    roster,
)
from rolemaker.roles.roster import this_process
from rolemaker.store.base import PrefixStore, Store
from rolemaker.store.errors import RendezvousTimeoutError
from rolemaker.store.records import decode, encode

Claim = dict[str, Any]

_CLAIM = {"id": str, "who": str, "host": str, "size": int, "first": int, "stop": int}
_ROUND = {"name": str, "generation": int}
_OVER = "over"  # the key that tells a host outside the job that it is no longer needed
_FORMED = b"formed"
_HEARTBEAT_PATIENCE = 3.0
_REFUSAL_PATIENCE = 1.0  # seconds to wait for late members, to tell them why the round failed


class StaticRendezvous(RendezvousHandler):
    def __init__(self, store: Store, params: RendezvousParameters) -> None:
        self._whole_store, self._store = store, PrefixStore(store, job_prefix(params.run_id))
        self._params, self._is_closed = params, False
        note_request(self, params.backend, params.run_id)
        rank = range(params.max_nodes) if params.rank is None else params.rank
        self._ranks = rank if isinstance(rank, range) else range(rank, rank + 1)
        self._round: dict[str, Any] = {}
        self._id = ""
        self._dead: set[str] = set()
        self._restarts = itertools.count()

    def next_rendezvous(self) -> RendezvousInfo:
        params, finished = self._params, self._round
        deadline = time.monotonic() + join_timeout(params)
        self._id = os.urandom(8).hex()
        claim = {
            "id": self._id,
            "who": this_process(),
            "host": network.host_key(),
            "size": params.max_nodes,
            "first": self._ranks.start,
            "stop": self._ranks.stop,
        }
        current = self._current_round()
        if self._store.is_fresh and self._store.get(_OVER) == _FORMED:
            raise RendezvousError(
                f"The port of {params.endpoint} is busy with a job that has all its processes. "
                "Give each job its own port."
            )
        # Whoever could be rank 0 may lead, and the last to try does.
        if 0 in self._ranks and not (self._store.is_fresh and current not in (None, finished)):
            generation = current["generation"] + 1 if current else 0
            self._store.set("round", encode({"name": claim["id"], "generation": generation}))
        answer = None
        while answer is None:
            current = self._current_round()
            if current not in (None, finished, self._round):
                assert current
                self._round = current
                self._store.add_item(f"{current['name']}/claims", encode(claim))
            if self._round.get("name") == claim["id"]:
                self._lead(deadline)
            if self._round is finished:
                time.sleep(0.01)
            else:
                self._beat()
                patience = min(0.5, max(0.0, deadline - time.monotonic()))
                answer = self._store.wait(self._answer_key(self._id), patience)
            if answer is None and time.monotonic() > deadline:
                answer = self._last_moment_answer(self._round is not finished)
        return self._info(answer)

    def _last_moment_answer(self, has_round: bool) -> bytes:
        """At the deadline, check once more for the leader's answer. Raises if there is none."""
        claims = self._claims() if has_round else []
        self._drop_the_dead([claim for claim in claims if claim["id"] == self._round["name"]])
        if has_round and (answer := self._store.get(self._answer_key(self._id))):
            return answer  # a leader stops its heartbeat once it has answered, so it was not dead
        if self._round.get("name") in self._dead:  # an earlier job's round
            claims = []
        if conflict := self._conflict(claims):
            raise RendezvousError(conflict)
        raise RendezvousTimeoutError(self._absence(claims))

    def _drop_the_dead(self, claims: list[Claim]) -> None:
        """Note as dead those of ``claims`` whose heartbeat stands still for a few seconds.

        A member that waits beats twice a second.
        """

        def beat(claim: Claim) -> bytes | None:
            return self._store.get(f"{self._round['name']}/beats/{claim['id']}")

        silent = {claim["id"]: (claim, beat(claim)) for claim in claims if claim["id"] != self._id}
        if not silent:
            return
        for _ in polls(_HEARTBEAT_PATIENCE + len(silent) / 200):
            self._beat()
            silent = {name: pair for name, pair in silent.items() if beat(pair[0]) == pair[1]}
            if not silent or self._store.get(self._answer_key(self._id)):
                break
        self._dead |= silent.keys()

    def _beat(self) -> None:
        self._store.set(f"{self._round['name']}/beats/{self._id}", b"%d" % time.monotonic_ns())

    def _info(self, data: bytes) -> RendezvousInfo:
        answer = decode(data, error=str)
        if error := answer["error"]:
            raise (RendezvousTimeoutError if answer.get("is_timeout") else RendezvousError)(error)
        answer = decode(data, rank=int, is_on_one_host=bool)
        return RendezvousInfo(
            answer["rank"],
            self._params.max_nodes,
            PrefixStore(self._store, f"{self._round['name']}/shared"),
            self._round["generation"],
            next(self._restarts),
            answer["is_on_one_host"],
        )

    def has_changed(self) -> bool:
        return self._current_round() != self._round

    def is_closed(self) -> bool:
        return self._is_closed

    def set_closed(self) -> None:
        self._is_closed = True
        self._store.set(_OVER, _FORMED)
        self._whole_store.discard(job_prefix(self._params.run_id))

    def shutdown(self) -> bool:
        self._whole_store.close()
        return True

    def _current_round(self) -> dict[str, Any] | None:
        data = self._store.get("round")
        return decode(data, **_ROUND) if data else None

    def _claims(self) -> list[Claim]:
        items = self._store.items(f"{self._round['name']}/claims")
        claims = (decode(item, **_CLAIM) for item in dict.fromkeys(items))
        return [claim for claim in claims if claim["id"] not in self._dead]

    def _lead(self, deadline: float) -> None:
        """Answer every claim, unless another leader takes over."""
        count, claims = 0, []
        for waited in polls(deadline - time.monotonic()):
            if self._current_round() != self._round:
                return
            last_count, count = count, len(self._store.items(f"{self._round['name']}/claims"))
            if count != last_count:
                claims = self._claims()
                # A claim may have outlived its process, which may since have been replaced.
                is_old = waited > _HEARTBEAT_PATIENCE + count / 200
                if self._conflict(claims) or (is_old and len(claims) == self._params.max_nodes):
                    self._drop_the_dead(claims)
                    claims = [claim for claim in claims if claim["id"] not in self._dead]
                if conflict := self._conflict(claims):
                    self._refuse(conflict)
                    return
            if len(claims) == self._params.max_nodes:
                is_on_one_host = len({claim["host"] for claim in claims}) == 1
                for rank, claim in self._assign_ranks(claims)[0].items():
                    self._answer(claim, error="", rank=rank, is_on_one_host=is_on_one_host)
                return
            self._beat()
            time.sleep(count * 1e-4)  # each poll reads every claim, so large jobs poll less often
        self._refuse(self._absence(claims), is_timeout=True)

    def _answer(self, claim: Claim, **answer: object) -> None:
        self._store.set(self._answer_key(claim["id"]), encode(answer))

    def _answer_key(self, member: str) -> str:
        return f"{self._round['name']}/answers/{member}"

    def _refuse(self, error: str, is_timeout: bool = False) -> None:
        for _ in polls(0.0 if is_timeout else _REFUSAL_PATIENCE):
            if len(claims := self._claims()) >= self._params.max_nodes:
                break
        for claim in claims:
            self._answer(claim, error=error, is_timeout=is_timeout)
        self._store.set(_OVER, error.encode())

    def _assign_ranks(self, claims: list[Claim]) -> tuple[dict[int, Claim], Claim | None]:
        """Give each claim a rank that it accepts, starting with those that accept the fewest.

        Returns the claims by rank, and the first claim for which no rank was left, if any.
        """
        by_rank: dict[int, Claim] = {}
        free: dict[tuple[int, int], Any] = {}
        for claim in sorted(claims, key=lambda c: (c["stop"] - c["first"], c["host"], c["who"])):
            span = (claim["first"], min(claim["stop"], self._params.max_nodes))
            ranks = free.setdefault(span, (rank for rank in range(*span) if rank not in by_rank))
            rank = next(ranks, None)
            if rank is None:
                return by_rank, claim
            by_rank[rank] = claim
        return by_rank, None

    def _conflict(self, claims: list[Claim]) -> str | None:
        size = self._params.max_nodes
        if odd := next((claim for claim in claims if claim["size"] != size), None):
            usual = next(claim for claim in claims if claim["size"] == size)
            rows = (f"  {c['who']} (rank {c['first']}) says {c['size']}\n" for c in (usual, odd))
            return f"The members disagree on the job's size:\n{''.join(rows)}Give all the same."
        by_rank, extra = self._assign_ranks(claims)
        if extra is None:
            return None
        ranks = list(range(extra["first"], min(extra["stop"], size)))
        rivals = [*(by_rank[rank] for rank in ranks[:8]), extra]
        rows = (f"  {claim['who']}\n" for claim in rivals)
        return (
            f"Too many members claim to be {roster(self._params).name(*ranks)}:\n{''.join(rows)}"
            "Give each its own rank or id, and each job its own rendezvous."
        )

    def _absence(self, claims: list[Claim]) -> str:
        params = self._params
        missing = [0]  # with no claims, the leader has not opened a round
        if claims:
            by_rank, _ = self._assign_ranks(claims)
            missing = [rank for rank in range(params.max_nodes) if rank not in by_rank] or missing
        return (
            f"The job {params.run_id!r} did not assemble in time: "
            f"{roster(params).name(*missing)} did not come. Every process must connect, servers "
            "too, with the same rendezvous and job id. If some are only slow, raise join_timeout."
        ) + hosting_hint(params)


def await_end(store: Store, params: RendezvousParameters) -> None:
    """For a store's host outside the job: wait until the job has formed, or raise."""
    limit = join_timeout(params)
    outcome = PrefixStore(store, job_prefix(params.run_id)).wait(_OVER, limit)
    if outcome != _FORMED:
        raise RendezvousError(
            outcome.decode(errors="replace")
            if outcome
            else f"The job did not assemble in {limit:g} s. Start it, or raise join_timeout."
        )
