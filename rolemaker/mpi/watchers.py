"""The coordinator's side of the death watch: it tells each process how the others end.

Each message is a line of JSON. A process says ``["end", reason]`` and hangs up. One that hangs up
without that has died. After ``["failing", reason]`` the others are told only once the process has
exited, when it can no longer touch their memory. In each case they get ``["ended", rank, reason]``.

A coordinator lives beside one rank, its owner, and may go with that rank's container or node. So
when the owner leaves a job of several hosts, another rank is asked to ``["take over"]``. That rank
starts a new coordinator and answers ``["took over", endpoint]``, or else ``["declined"]``. The rest
hear ``["move", owner, endpoint]``, connect there, and say ``["moved"]``. The owner's connection
closes only after that.
"""

import asyncio
import contextlib
import json
from collections.abc import Callable

from rolemaker.mpi import LEFT
from rolemaker.mpi.ticket import Ticket, line, say_last
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint

_TIME_TO_END_TOGETHER = 0.2  # seconds; most jobs' ranks end together, and need no hand-over


class Watchers:
    def __init__(self, size: int, secret: str, host_timeout: float, owner: int | None) -> None:
        """``owner`` is None for a coordinator that is part of a launcher."""
        self.hosts: dict[int, str] = {}  # of every rank that has come
        self._awaited = set(range(size))
        self._secret = secret
        self._host_timeout, self._owner = host_timeout, owner
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self.reasons: dict[int, str] = {}
        self._successor: tuple[int, str] | None = None
        self._declined: set[int] = set()
        self._is_handing_over = False
        self._changed = asyncio.Event()

    @property
    def is_done(self) -> bool:
        """Whether every process has ended or moved on."""
        return not (self._awaited or self._writers or self._is_handing_over)

    async def serve(
        self, rank: int, host: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.hosts[rank], self._writers[rank] = host, writer
        self._awaited.discard(rank)
        self._changed.set()
        writer.write(b"".join(line("ended", *pair) for pair in self.reasons.items()))
        network.keep_alive(writer.get_extra_info("socket"), self._host_timeout)
        reason: str | None = "died"
        silence = f"is cut off from the network (silent for {self._host_timeout:g} s)"
        try:
            while received := await reader.readline():
                match json.loads(received):
                    case ["end", str(reason)]:
                        break
                    case ["failing", str(reason)]:
                        pass
                    case ["moved"]:
                        reason = None
                        break
                    case ["took over", str(endpoint)]:
                        self._successor = rank, endpoint
                    case ["declined"]:
                        self._declined.add(rank)
                self._changed.set()
        except OSError as error:
            reason = reason if isinstance(error, ConnectionError) else silence
        finally:
            del self._writers[rank]
            self._record(rank, reason)
        if rank == self._owner and reason == LEFT:
            self._is_handing_over = True
            try:
                await self._hand_over(host)
            finally:
                self._is_handing_over = False

    def give_up_on_latecomers(self) -> None:
        """Stop waiting for ranks that have not connected.

        The first coordinator reports them as dead. After a hand-over they may well be alive, so a
        later coordinator does not.
        """
        if self._owner == 0:
            for rank in sorted(self._awaited):
                self._record(rank, "joined, but then died or could not reach the coordinator")
        self._awaited.clear()
        self._changed.set()

    def expel(self, rank: int, reason: str) -> None:
        """Report ``rank`` as ended and drop its connection, which ends it if it still runs."""
        if writer := self._writers.get(rank):
            writer.transport.abort()
        self._record(rank, reason)

    def _record(self, rank: int, reason: str | None) -> None:
        self._changed.set()
        if reason is not None and rank not in self.reasons:
            self.reasons[rank] = reason
            self._tell_all("ended", rank, reason)

    def _tell_all(self, *message: object) -> None:
        for writer in self._writers.values():
            if not writer.is_closing():
                writer.write(line(*message))

    async def _until(self, is_true: Callable[[], object]) -> None:
        while not is_true():
            self._changed.clear()
            await self._changed.wait()

    async def _hand_over(self, own_host: str) -> None:
        await self._until(lambda: not self._awaited)  # some may still be moving here
        if all(self.hosts[rank] == own_host for rank in self._writers):
            return  # they keep this host, or container, alive
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._until(lambda: not self._writers), _TIME_TO_END_TOGETHER)
        while not self._successor and (candidates := self._writers.keys() - self._declined):
            await self._ask_to_take_over(max(candidates))
        if self._successor:
            self._tell_all("move", *self._successor)
            await self._until(lambda: not self._writers)
            ticket = Ticket(Endpoint.parse(self._successor[1]), self._secret)
            for rank, reason in self.reasons.items():  # tell the successor who has ended
                with ticket.connect_death_watch(rank) as connection:
                    say_last(connection, "end", reason)

    async def _ask_to_take_over(self, rank: int) -> None:
        self._writers[rank].write(line("take over"))
        await self._until(
            lambda: self._successor or rank in self._declined or rank not in self._writers
        )
