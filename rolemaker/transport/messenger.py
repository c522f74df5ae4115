"""Ordered messages between the processes of a job, over one MPI communicator.

Letters are small pickles that all share one MPI tag, so each pair of processes sees one ordered
stream: once "I have left" is read, so is everything sent before it. Bodies are raw bytes of any
size, under tags of their own. No call here waits, since the peer may be stopped.
"""

import itertools
import pickle
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rolemaker.transport.doorbell import Doorbell

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_LETTER_TAG = 0
# Far below the 2 GiB of an MPI without large counts, and small enough to pipeline.
PIECE = 2 << 20


class Messenger:
    """One process's end. Without a communicator it can only write to itself."""

    def __init__(
        self,
        comm: "Intracomm | None",
        bells: Mapping[int, Doorbell],
        on_notice: Callable[[int, Any], None],
    ) -> None:
        self.rank = comm.rank if comm else 0
        self.lock = threading.RLock()
        self.bells = bells
        self.sent: Counter[int] = Counter()  # letters by peer, notices apart
        self.received: Counter[int] = Counter()
        self.handled = 0  # letters that this process has chosen to send or take
        self._comm = comm
        self._on_notice = on_notice
        self._letters: dict[Hashable, dict[int, deque[Any]]] = {}
        self._arriving: dict[int, deque[tuple[Request, bytearray]]] = {}
        self._sends: list[Request] = []  # a request keeps its buffer alive
        self._receives: list[Request] = []
        self._serials = (itertools.count(1), itertools.count(1))
        self._is_discarding = False
        self._tag_limit = 32767
        if comm:
            from mpi4py import MPI

            self._status = MPI.Status()
            self._any_source, self._any_tag = MPI.ANY_SOURCE, MPI.ANY_TAG
            self._tag_limit = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or self._tag_limit

    def post(self, dest: int, address: Hashable, content: object) -> "list[Request]":
        """Send a letter. The address None makes it a notice, which is handled on arrival."""
        with self.lock:
            if address is not None:
                self.sent[dest] += 1
                self.handled += 1
            if dest == self.rank:
                self._deliver(dest, address, content)
                return []
            letter = pickle.dumps((address, content), pickle.HIGHEST_PROTOCOL)
            requests = self._start_send(letter, dest, _LETTER_TAG)
        if bell := self.bells.get(dest):
            bell.ring()
        return requests

    def take(self, address: Hashable, sources: Collection[int]) -> tuple[int, Any] | None:
        """The next letter at ``address`` from any of ``sources``, who are served in turn."""
        with self.lock:
            source = self.find(address, sources)
            if source is None:
                return None
            by_source = self._letters[address]
            queue = by_source.pop(source)
            content = queue.popleft()
            self.handled += 1
            if queue:
                by_source[source] = queue
            elif not by_source:
                del self._letters[address]
            return source, content

    def put_back(self, address: Hashable, source: int, content: object) -> None:
        """Return a taken letter to the head of its queue."""
        with self.lock:
            self._letters.setdefault(address, {}).setdefault(source, deque()).appendleft(content)

    def find(self, address: Hashable, sources: Collection[int]) -> int | None:
        """One of ``sources`` whose letter lies at ``address``."""
        with self.lock:
            for source in self._letters.get(address, ()):
                if source in sources:
                    return source
        return None

    def new_tag(self, *, lasting: bool = False) -> int:
        """A tag for bodies that this process sends. Lasting ones are odd, so they never clash."""
        return 2 * (next(self._serials[lasting]) % (self._tag_limit // 2 - 1) + 1) + lasting

    def send_body(self, body: Bytes, dest: int, tag: int) -> "list[Request]":
        with self.lock:
            requests = []
            for at in range(0, body.size, PIECE):
                requests += self._start_send(body[at : at + PIECE], dest, tag)
            return requests

    def receive_body(self, body: Bytes, source: int, tag: int) -> "list[Request]":
        with self.lock:
            if not self._comm:
                return []
            pieces = (body[at : at + PIECE] for at in range(0, body.size, PIECE))
            requests = [self._comm.Irecv(piece, source, tag) for piece in pieces]
            self._receives = [*filter(None, self._receives), *requests]
            return requests

    def is_done(self, request: "Request") -> bool:
        with self.lock:
            return not request or (self._comm is not None and request.Test())

    def pump(self) -> None:
        """Drive MPI, and sort the letters that have come."""
        with self.lock:
            comm = self._comm
            if not comm:
                return
            status = self._status
            tag = self._any_tag if self._is_discarding else _LETTER_TAG
            # A probe that finds nothing may have fetched what the next one finds.
            while message := comm.Improbe(self._any_source, tag, status) or comm.Improbe(
                self._any_source, tag, status
            ):
                buffer = bytearray(status.Get_count())
                request = message.Irecv(buffer)
                if status.tag == _LETTER_TAG:
                    self._arriving.setdefault(status.source, deque()).append((request, buffer))
                else:
                    self._receives.append(request)
            for source, queue in list(self._arriving.items()) if self._arriving else ():
                while queue and queue[0][0].Test():
                    self._deliver(source, *pickle.loads(queue.popleft()[1]))
                if not queue:
                    del self._arriving[source]

    def is_idle(self) -> bool:
        """Drop finished requests, and say whether none is left."""
        with self.lock:
            self._sends = [request for request in self._sends if not self.is_done(request)]
            self._receives = [request for request in self._receives if not self.is_done(request)]
            return not (self._sends or self._receives or self._arriving)

    def discard_from_now(self) -> None:
        """Accept and drop all but notices, so that no peer's send stays pending."""
        with self.lock:
            self._is_discarding = True
            self._letters.clear()
            for request in filter(None, self._receives):
                request.Cancel()

    @property
    def backlog(self) -> int:
        """About how many sends are pending."""
        return len(self._sends)

    def detach(self) -> None:
        """Touch MPI no more: daemon threads may still call in after it has ended."""
        with self.lock:
            self._comm, self.bells = None, {}

    def _start_send(self, data: bytes | Bytes, dest: int, tag: int) -> "list[Request]":
        if not self._comm:
            return []
        request = self._comm.Isend(data, dest, tag)
        if request.Test():
            return []
        while self._sends and not self._sends[-1]:
            self._sends.pop()
        self._sends.append(request)
        return [request]

    def _deliver(self, source: int, address: Hashable, content: object) -> None:
        if address is None:
            self._on_notice(source, content)
            return
        self.received[source] += 1
        if not self._is_discarding:
            self._letters.setdefault(address, {}).setdefault(source, deque()).append(content)
        if bell := self.bells.get(self.rank):
            bell.ring()  # the letter may be for another thread
