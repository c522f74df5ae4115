"""The server that makes separately started processes one MPI world, and sees each one end.

MPI talks PMI-1 to it (Flux RFC 13). A process may also hold a second connection, on which it hears
of the others' ends (``watchers.py``). A connection starts with a line of JSON that gives its
purpose, rank and host.
"""

import asyncio
import itertools
import json
import os
import socket
from collections.abc import Container, Sequence

from rolemaker.mpi.watchers import Watchers
from rolemaker.net import serving
from rolemaker.net.serving import Refused
from rolemaker.settings import SECRET

_MOST_BYTES_PER_RANK = 1 << 20
_MOST_VALUE_BYTES = 1024  # MPICH's own limit
_FIXED_ANSWERS = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
    "get_maxes": f"maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={_MOST_VALUE_BYTES}",
    "get_appnum": "appnum rc=0 appnum=0",
    "get_my_kvsname": "my_kvsname rc=0 kvsname={name}",
    "get_universe_size": "universe_size rc=0 size={size}",
    "finalize": "finalize_ack rc=0",
}


def process_mapping(hosts: Sequence[object]) -> str:
    """Which ranks share a host, as blocks of (first host, hosts, ranks on each)."""
    numbers: dict[object, int] = {}
    blocks: list[list[int]] = []
    for host, run in itertools.groupby(hosts):
        number, count = numbers.setdefault(host, len(numbers)), len(list(run))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (number, count):
            blocks[-1][1] += 1
        else:
            blocks.append([number, 1, count])
    return "(vector," + ",".join(f"({a},{b},{c})" for a, b, c in blocks) + ")"


class PmiServer(serving.Server):
    line_limit = 4096

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        secret: str,
        size: int,
        host_timeout: float,
        owner: int | None = None,
    ) -> None:
        super().__init__(listeners, secret)
        self.size = size
        self._name = f"rolemaker_{os.urandom(4).hex()}"
        self._values: dict[str, str] = {}
        self._hosts: dict[int, str] = {}
        self._all_here = asyncio.Event()
        self._in_barrier: dict[int, asyncio.StreamWriter] = {}
        self._ended: set[int] = set()
        self._unused: set[int] = set()  # ended without ever starting MPI
        self._starting: set[int] = set()  # have begun to start MPI
        self._watchers = Watchers(size, secret, host_timeout, owner)
        self._is_unattended = False

    @property
    def stranded_by(self) -> int | None:
        """A rank that ended without starting MPI, while others wait for it in ``MPI_Init``."""
        return min(set(self._unused), default=None) if self._starting else None

    def reason(self, rank: int) -> str | None:
        """How a rank has ended, if it has."""
        return self._watchers.reasons.get(rank)

    def expel(self, rank: int, reason: str) -> None:
        """From another thread: tell the job to go on without this rank."""
        self._loop.call_soon_threadsafe(self._watchers.expel, rank, reason)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        match json.loads(await asyncio.wait_for(reader.readline(), serving.SILENCE_LIMIT)):
            case ["pmi", int(rank), str(host)] if self._is_new(rank, self._hosts):
                self._hosts[rank] = host
                await self._serve_pmi(rank, reader, writer)
            case ["death watch", int(rank), str(host)] if self._is_new(rank, self._watchers.hosts):
                try:
                    await self._watchers.serve(rank, host, reader, writer)
                finally:
                    self._stop_if_done()

    def _is_new(self, rank: int, known: Container[int]) -> bool:
        return 0 <= rank < self.size and rank not in known

    async def _serve_pmi(
        self, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        stored = 0
        try:
            while line := await reader.readline():
                head, _, value = line.decode().rstrip("\n").partition(" value=")
                fields = dict(field.partition("=")[::2] for field in head.split())
                self._count_as_starting(rank)
                if fields.get("cmd") == "put":
                    stored += len(line)
                if stored > _MOST_BYTES_PER_RANK:
                    raise Refused
                if answer := await self._answer(rank, fields, value, writer):
                    writer.write(f"cmd={answer}\n".encode())
                    await writer.drain()
        finally:
            (self._ended if rank in self._starting else self._unused).add(rank)
            self._check_barrier()

    def _count_as_starting(self, rank: int) -> None:
        """Once every rank is starting, let ``get`` be answered.

        Until then early ranks sleep in their first ``get``. Later in ``MPI_Init`` they would spin.
        """
        self._starting.add(rank)
        if len(self._starting) == self.size and not self._all_here.is_set():
            mapping = process_mapping([self._hosts[at] for at in range(self.size)])
            if len(mapping) < _MOST_VALUE_BYTES - 64:  # without it, MPI compares host names
                self._values["PMI_process_mapping"] = mapping
            self._all_here.set()

    async def _answer(
        self, rank: int, fields: dict[str, str], value: str, writer: asyncio.StreamWriter
    ) -> str | None:
        command, key = fields.get("cmd", ""), fields.get("key", "")
        if command == "init" and fields.get("pmi_version") != "1":
            return "response_to_init pmi_version=1 pmi_subversion=1 rc=-1"
        if command in _FIXED_ANSWERS:
            return _FIXED_ANSWERS[command].format(name=self._name, size=self.size)
        if command == "put":
            self._values[key] = value
            return "put_result rc=0"
        if command == "get":
            await self._all_here.wait()
            if key in self._values:
                return f"get_result rc=0 value={self._values[key]}"
            return "get_result rc=-1 msg=key_not_found"
        if command != "barrier_in":  # an abort, or spawning and naming, which are not offered
            raise Refused
        self._in_barrier[rank] = writer
        self._check_barrier()
        return None

    def _check_barrier(self) -> None:
        if len(self._in_barrier.keys() | self._ended) == self.size:
            while self._in_barrier:
                self._in_barrier.popitem()[1].write(b"cmd=barrier_out rc=0\n")

    def run_unattended(self, patience: float) -> None:
        """Serve until the job's last process has ended, or has moved to another coordinator."""
        self._is_unattended = True
        self._loop.call_later(patience, self._give_up_on_latecomers)
        self.run()

    def _give_up_on_latecomers(self) -> None:
        self._watchers.give_up_on_latecomers()
        self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._is_unattended and self._watchers.is_done:
            self._stopping.set()


def main(size: str, host_timeout: str, owner: str, patience: str, *descriptors: str) -> None:
    """The coordinator as a process of its own."""
    listeners = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors]
    secret = os.environ[SECRET]
    coordinator = PmiServer(listeners, secret, int(size), float(host_timeout), int(owner))
    coordinator.run_unattended(float(patience))
