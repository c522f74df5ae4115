"""The ways to reduce arrays of one shape, each with its views of shared memory made once."""

import math
from typing import Protocol

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.operands import Rule
from rolemaker.collectives.signatures import Signature
from rolemaker.health.state import Work


class Reducer(Protocol):
    rule: Rule

    def run(
        self, wait: Work, agreed: Signature, x: Array, room: Array, divisor: float, start: int
    ) -> None:
        """Agree, then fill ``room`` with the flat result from index ``start`` on.

        ``room`` may have any strides and may overlap ``x``. Only a mean uses ``divisor``.
        """


def reducer_for(rounds: Communicator, rule: Rule, shape: tuple[int, ...]) -> Reducer:
    reducer: Reducer | None = rounds.remembered.get((rule, shape))
    if reducer is None:
        transport = rounds.transport
        if math.prod(shape) * rule.work.itemsize > transport.slot_bytes:
            reducer = _InBlocks(rounds, rule, shape)
        elif transport.is_on_one_host:
            reducer = _InSlots(rounds, rule, shape)
        else:
            reducer = _InRecords(rounds, rule)
        rounds.remember((rule, shape), reducer)
    return reducer


def _deliver(rule: Rule, values: Array, room: Array, divisor: float, start: int = 0) -> None:
    if values.shape != room.shape:
        values = values.reshape(-1)[start : start + room.size].reshape(room.shape)
    if rule.op == "mean":
        np.divide(values, divisor, out=room, casting="unsafe")
    else:
        room[...] = values


class _InSlots:
    """One host, one wait: each member fills its slot, then combines all of them."""

    def __init__(self, rounds: Communicator, rule: Rule, shape: tuple[int, ...]) -> None:
        self.rule = rule
        self._rounds, self._shape = rounds, shape
        self._host = host = rounds.transport.host
        self._is_plain_pair = host.count == 2 and rule.op != "mean" and rule.work == rule.result
        self._sides = []
        for rows in host.slots(rule.work, math.prod(shape)):
            own, first, second, shared = (rows[at].reshape(shape) for at in (host.index, 0, 1, -1))
            self._sides.append((own, first, second, rows[:-1], shared))

    def run(
        self, wait: Work, agreed: Signature, x: Array, room: Array, divisor: float, start: int
    ) -> None:
        host, rule = self._host, self.rule
        own, first, second, stack, shared = self._sides[host.side]
        own[...] = x
        if not host.sign(wait, agreed.digest):
            self._rounds.disagree(wait, agreed)
        if self._is_plain_pair and room.shape == self._shape:
            rule.combine(first, second, out=room, casting="unsafe")
        elif host.is_crowded and host.is_result_shared():
            _deliver(rule, shared, room, divisor, start)
        else:
            total = rule.combine.reduce(stack, 0, rule.work).reshape(self._shape)
            if host.is_crowded:  # members take turns on the cores, so the first saves the rest
                shared[...] = total
                host.mark_result_shared()
            _deliver(rule, total, room, divisor, start)


class _InRecords:
    """Several hosts: small payloads ride in the arrival round."""

    def __init__(self, rounds: Communicator, rule: Rule) -> None:
        self.rule = rule
        self._rounds = rounds

    def run(
        self, wait: Work, agreed: Signature, x: Array, room: Array, divisor: float, start: int
    ) -> None:
        rule = self.rule
        data = x.astype(rule.work, copy=False).tobytes()
        records = self._rounds.transport.arrive(wait, agreed.digest, data)
        if records is None:
            self._rounds.disagree(wait, agreed)
        stack = np.ndarray((len(records), x.size), rule.work, b"".join(records))
        _deliver(rule, rule.combine.reduce(stack, 0, rule.work), room, divisor, start)


class _InBlocks:
    """Any size, a block at a time: within each host, then between hosts."""

    def __init__(self, rounds: Communicator, rule: Rule, shape: tuple[int, ...]) -> None:
        self.rule = rule
        self._rounds = rounds
        self._size = size = math.prod(shape)
        host, itemsize = rounds.transport.host, rule.work.itemsize
        has_cores = rounds.transport.is_on_one_host and not host.is_crowded
        self._length = tuning.part_bytes(size * itemsize, host.count, has_cores) // itemsize
        self._blocks = {
            part: host.blocks(rule.work, part) for part in (self._length, size % self._length)
        }

    def run(
        self, wait: Work, agreed: Signature, x: Array, room: Array, divisor: float, start: int
    ) -> None:
        # A block of the result may only replace input that has been read.
        is_safe = (
            self._size == self._length
            or room is x
            or not np.may_share_memory(room, x)
            or room.__array_interface__ == x.__array_interface__
        )
        result = room if is_safe and room.flags.c_contiguous else np.empty(room.shape, room.dtype)
        self._rounds.agree(wait, agreed)
        self._pass_blocks(wait, x.ravel(), result.ravel(), divisor, start)
        if result is not room:
            room[...] = result

    def _pass_blocks(
        self, wait: Work, source: Array, result: Array, divisor: float, start: int
    ) -> None:
        rule, transport = self.rule, self._rounds.transport
        across_hosts = None if transport.is_on_one_host else transport.across_hosts
        with np.errstate(all="ignore"):  # an overflow that raised here would strand the others
            for offset in range(0, self._size, self._length):
                part = source[offset : offset + self._length]
                blocks = self._blocks[part.size]
                total = transport.host.reduce(wait, part, rule.combine, blocks, across_hosts)
                low, high = max(offset, start), min(offset + part.size, start + result.size)
                if low < high:
                    values = total[low - offset : high - offset]
                    _deliver(rule, values, result[low - start : high - start], divisor)
