"""The few point-to-point calls that a Messenger needs, on MPI or in one process's memory."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

PACKET_TAG = 0  # every other tag belongs to one message's payload


class Request(Protocol):
    """Like MPI's request, it becomes false once a test has found it complete."""

    def Test(self) -> bool: ...
    def Cancel(self) -> None: ...


class Wire(Protocol):
    rank: int
    size: int
    packet_bytes: int
    tag_limit: int
    isend: Callable[[Any, int, int], Request]
    irecv: Callable[[Any, int, int], Request]
    test_some: Callable[[Any], object]
    faults: tuple[type[Exception], ...]  # what its calls raise about a peer that has died

    def probe(self) -> int | None:
        """The sender of a packet for which no receive is posted."""


class MpiWire:
    packet_bytes = 65 << 10  # a message of 64 KiB and its headers

    def __init__(self, comm: "Intracomm", outlives_peers: bool = False) -> None:
        from mpi4py import MPI

        self.rank, self.size = comm.rank, comm.size
        self.tag_limit: int = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767
        self.isend: Callable[[Any, int, int], Request] = comm.Isend
        self.irecv: Callable[[Any, int, int], Request] = comm.Irecv
        self.test_some: Callable[[Any], object] = MPI.Request.Testsome
        self.faults: tuple[type[Exception], ...] = ()
        if outlives_peers:  # Testany ends one request, so an error shows which one has failed
            self.test_some, self.faults = MPI.Request.Testany, (MPI.Exception,)
        self._iprobe, self._anyone, self._status = comm.Iprobe, MPI.ANY_SOURCE, MPI.Status()

    def probe(self) -> int | None:
        is_found = self._iprobe(self._anyone, PACKET_TAG, self._status)
        return self._status.source if is_found else None


class MemoryNetwork:
    """Ranks that all live in this process: a job of one, or a simulation of a large one."""

    def __init__(self, size: int) -> None:
        self.wires = [MemoryWire(self, rank, size) for rank in range(size)]
        self.packets = 0  # sent so far, by all ranks


class MemoryWire:
    packet_bytes = 4 << 10
    tag_limit = 2**31 - 1
    faults: tuple[type[Exception], ...] = ()

    def __init__(self, network: MemoryNetwork, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.isend: Callable[[Any, int, int], Request] = self._send
        self.irecv: Callable[[Any, int, int], Request] = self._receive
        self.test_some: Callable[[Any], object] = lambda requests: [r.Test() for r in requests]
        self.unmatched: dict[tuple[int, int], deque[bytes]] = {}  # by source and tag
        self.posted: dict[tuple[int, int], deque[_MemoryRequest]] = {}
        self._network = network

    def probe(self) -> int | None:
        return next((source for source, tag in self.unmatched if tag == PACKET_TAG), None)

    def _send(self, data: Any, dest: int, tag: int) -> Request:
        self._network.packets += tag == PACKET_TAG
        peer, key = self._network.wires[dest], (self.rank, tag)
        if key in peer.posted:
            _pop(peer.posted, key).fill(bytes(data))
        else:
            peer.unmatched.setdefault(key, deque()).append(bytes(data))
        return _MemoryRequest(None)

    def _receive(self, buffer: Any, source: int, tag: int) -> Request:
        request, key = _MemoryRequest(buffer), (source, tag)
        if key in self.unmatched:
            request.fill(_pop(self.unmatched, key))
        else:
            self.posted.setdefault(key, deque()).append(request)
        return request


class _MemoryRequest:
    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer  # until it is filled
        self._is_active = True

    def __bool__(self) -> bool:
        return self._is_active

    def fill(self, data: bytes) -> None:
        if self._buffer is not None:
            memoryview(self._buffer)[: len(data)] = data
            self._buffer = None

    def Test(self) -> bool:
        self._is_active = self._buffer is not None
        return not self._is_active

    def Cancel(self) -> None:
        self._buffer = None


def _pop(queues: dict[tuple[int, int], deque[Any]], key: tuple[int, int]) -> Any:
    item = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return item
