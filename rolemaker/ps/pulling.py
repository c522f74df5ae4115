"""Making a pull's result from the servers' replies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rolemaker.collectives import buffers, staging
from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps import wire
from rolemaker.ps.memory import Pool
from rolemaker.ps.request import Reply
from rolemaker.ps.routing import take_rows
from rolemaker.ps.served import ServedTable


class Pull:
    """The pull of one table. Replies go into ``recvbuf``, unless it is small and dense."""

    target: Array | None = None  # the result, or a view of ``out``
    recvbuf: Array | None = None
    shares: Sequence[Array] = ()  # each server's slice of ``recvbuf``
    is_direct = False  # ``recvbuf`` is the target

    def __init__(
        self,
        table: ServedTable,
        place: int,
        replies: Mapping[int, Reply],
        pool: Pool,
        out: Any,
        staged: staging.Staged | None,
    ) -> None:
        self.place, self._table, self._replies = place, table, replies
        self._pool, self._out, self._staged = pool, out, staged

    def _joined(self) -> Array:
        table, replies, place, values = self._table, self._replies, self.place, self.recvbuf
        if values is None and len(replies) == 1:
            values = replies[0].arrays[place]
        elif values is None:
            values = np.concatenate([replies[at].arrays[place] for at in range(len(replies))])
        for server, share in enumerate(self.shares):
            if (array := replies[server].arrays[place]) is not None and array is not share:
                share[...] = array
        return wire.widened(values, table.wire, table.dtype, self._pool) if table.wire else values

    def dense(self) -> Any:
        values = self._joined().reshape(self._table.shape)
        if self.target is None:
            values = values.copy()  # a view would keep the whole reply alive
            return self._staged.finish(values) if self._staged else values
        if not self.is_direct:
            self.target[...] = values
        return self._finished()

    def sparse(self, places: Array) -> Any:
        assert self.target is not None
        if self.target.flags.c_contiguous:
            take_rows(self.target, self._joined(), places)
        else:
            self.target[...] = self._joined()[places].reshape(self.target.shape)
        return self._finished()

    def _finished(self) -> Any:
        result = self.target if self._out is None else self._out
        return self._staged.finish(result) if self._staged else result


def staged_for(like: Any, ids: Any, out: Any) -> staging.Staged | None:
    try:
        return staging.stage("recv", staging.unsent(like) or staging.unsent(ids), out)
    except buffers.Unusable as error:
        raise ConfigError(f"{error}.") from None


def target_of(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    try:
        target = buffers.writable(out)[0]
    except buffers.Unusable as error:
        raise ConfigError(f"{error}.") from None
    if target.shape != shape or target.dtype != dtype:
        raise ConfigError(f"out is {target.dtype} {target.shape}. Pass {dtype} {shape}.")
    return target
