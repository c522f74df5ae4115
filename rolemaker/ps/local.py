"""In place of a connection: an engine in the client's own process."""

import pickle
import time

from rolemaker.ps.engine import Engine
from rolemaker.ps.request import Reply, Request
from rolemaker.ps.session import Session
from rolemaker.ps.stats import ClientStats
from rolemaker.transport.message import Message


class Local:
    """It has the calls of ``Remote``. A request is done as soon as it is started."""

    count = 1

    def __init__(self, engine: Engine, session: Session) -> None:
        self.steps = 0
        self.stats = ClientStats(0.0, [0], [0], [0])
        self.pool, self.maps_arena = engine.shards.pool, [False]
        self.time_limit, self.new_work = session.peers.time_limit, session.peers.work
        self._engine, self._rank = engine, session.peers.rank
        self._began = time.monotonic()

    def start(self, request: Request) -> None:
        engine = self._engine
        arrays = [array.copy() for its in request.arrays for array in its]  # type: ignore[union-attr]
        engine.computing[self._rank] = time.monotonic() - self._began - engine.busy()
        try:
            _, result = engine.perform(self._rank, request.ops, arrays)
        finally:
            self.steps = engine.step
        reply = request.replies[0] = Reply(Message(0, b"", bytearray(), None), engine.step)
        reply.answer = None if request.pulls else pickle.dumps(result)
        if request.pulls and result:
            engine.shards.settle()
            reply.arrays = [array.copy() for array in result]
        sent, received = (sum(array.nbytes for array in each) for each in (arrays, reply.arrays))
        self.stats.bytes_sent[0] += sent
        self.stats.bytes_received[0] += received
        request.nbytes = sent + received
        self.stats.requests[0] += 1

    def test(self, request: Request) -> bool:
        return True

    def _nothing_to_do(self, *_: object) -> None:
        pass

    offer_arena = check_usable = await_window = wait_until_sent = leave_to_monitor = _nothing_to_do
    wait = watch = abandon = disconnect = unsubscribe = _nothing_to_do
