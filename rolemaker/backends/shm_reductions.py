"""The algorithms of a reduction on one host. Each lists one member's steps.

For n members with S bytes each:

| algorithm | waits for all | a member reads | order of the terms |
|---|---|---|---|
| one-shot | 1 | n S, so only while that is small | by rank |
| two-shot | 2 for each window | 3 S | by rank |
| ring | 1 for each window | 3 S, in an nth of the cache | from a member that the lane fixes |
| direct | 2 | S, from arrays of ``Group.empty`` | by rank |

A *lane* is a run of elements that one member owns and finishes. A *cell* is the space in the block
for one window of a lane. A scan is a one-shot or a two-shot.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from rolemaker.backends import tuning
from rolemaker.backends.base import Rule, Share, Shares
from rolemaker.backends.schedule import AREA, SYNCHRONIZE, Code, Combine, Repeat, Span, Step, Wait
from rolemaker.backends.segment import LINE, Segment, whole_lines

HeadAndTail = tuple[list[Step], list[Step]]  # before the check-in, and after it


class Reducer:
    """One member's part in one reduction. ``out`` holds only what this member keeps."""

    def __init__(
        self, segment: Segment, rule: Rule, size: int, shares: Shares, x: Span, out: Span
    ) -> None:
        self.segment, self.rule, self.size, self.shares = segment, rule, size, shares
        self.x, self.out = x, out
        self.count, self.rank = self.segment.count, self.segment.index
        # Only min and max work in float16, and float32 gives the same for those.
        self.work = np.dtype(np.float32) if self.rule.work == np.float16 else self.rule.work
        self.nbytes = self.size * self.work.itemsize
        everything = [Share(member, 0, self.size) for member in range(self.count)]
        self.kept = {share.member: share for share in self.shares or everything}

    def through_blocks(self) -> HeadAndTail:
        """Choose the algorithm, from facts that are the same on every member."""
        if tuning.is_one_shot(self.nbytes, self.count, is_kept_by_all=self.shares is None):
            return self._one_shot()
        # In a reduce of two members, it is fastest for the root to combine everything while the
        # other member stages it.
        lanes = self._lanes(min(self.count, tuning.TWO_SHOT_LANES))
        lanes = self.shares if self.shares and self.count == 2 else lanes
        is_large = self.shares is None and tuning.is_ring(self.nbytes, self.segment.has_cores)
        if is_large or len(lanes) * self.count > tuning.TWO_SHOT_CELLS:
            return [], self._ring()
        return self._two_shot(lanes)

    def _one_shot(self) -> HeadAndTail:
        """Each member stages its whole input, and combines for itself all that it keeps."""
        cells = [self._cell(member, self.size) for member in range(self.count)]
        is_needed = bool(self.kept.keys() - {self.rank})
        head: list[Step] = [self._move(self.x, cells[self.rank], self.size)] if is_needed else []
        _, start, stop = self.kept.get(self.rank, Share(self.rank, 0, 0))
        cells[self.rank] = self.x
        sources = [cell.at(start) for cell in cells]
        return head, [self._finish(sources, [self.out], stop - start, stop - start)]

    def _two_shot(self, lanes: Sequence[Share]) -> HeadAndTail:
        """A reduce-scatter, in which each lane's owner combines it, and then an all-gather."""
        chunk, windows = self._cut(lanes, cells=len(lanes) * self.count)
        stage: list[Step] = []
        totals = [self._cell(at * self.count + lane.member, chunk) for at, lane in enumerate(lanes)]
        sources = []
        for at, (owner, start, stop) in enumerate(lanes):
            cells = [self._cell(at * self.count + member, chunk) for member in range(self.count)]
            if owner == self.rank:
                sources = [*cells[:owner], self.x.at(start), *cells[owner + 1 :]]
            else:
                stage.append(self._move(self.x.at(start), cells[self.rank], stop - start, chunk))
        rest = self._combine_and_gather(lanes, sources, totals, chunk)
        if windows == 1:
            return stage, rest
        return [], [Repeat(windows, [Code.ROUND, *stage, *SYNCHRONIZE, *rest])]

    def scan(self, terms: int) -> HeadAndTail:
        """This member keeps the total of the first ``terms`` inputs."""
        is_one_shot = self.count <= 2 or tuning.is_one_shot(self.nbytes, self.count, True)
        lanes = self._lanes(1 if is_one_shot else min(self.count, tuning.TWO_SHOT_LANES))
        chunk, windows = self._cut(lanes, cells=len(lanes) * self.count)
        stage, accumulate, finish = list[Step](), list[Step](), list[Step]()
        for at, (owner, start, stop) in enumerate(lanes):
            cells = [self._cell(at * self.count + member, chunk) for member in range(self.count)]
            x, length = self.x.at(start), stop - start
            if self.rank < self.count - 1:  # the last input is in nobody else's total
                stage.append(self._move(x, cells[self.rank], length, chunk))
            if owner == self.rank and not is_one_shot:
                accumulate += [
                    Combine(pair, pair[1:], length, chunk, self.work, self.rule.combine)
                    for pair in itertools.pairwise(cells[:-1])
                ]
            before = cells[: self.rank] if is_one_shot else cells[: self.rank][-1:]
            if terms:
                sources = [*before, x] if terms > self.rank else before
                finish.append(self._finish(sources, [self.out.at(start)], length, chunk))
        rest = finish if is_one_shot else [*accumulate, *SYNCHRONIZE, *finish]
        if windows == 1:
            return stage, rest
        return [], [Repeat(windows, [Code.ROUND, *stage, *SYNCHRONIZE, *rest])]

    def direct(self, xs: Sequence[Span], outs: Sequence[Span | None]) -> list[Step]:
        """Each member combines its lane straight from everyone's input. If it can reach every
        ``out`` too, it stores the result in them all."""
        lanes = self._lanes(self.count)
        _, start, stop = lanes[self.rank]
        sources = [x.at(start) for x in xs]
        if lanes is self.shares:
            targets = [self.out]
        elif all(outs[member] for member in self.kept):
            targets = [out.at(start) for at, out in enumerate(outs) if out and at in self.kept]
        else:
            chunk, windows = self._cut(lanes, cells=self.count)
            totals = [self._cell(member, chunk) for member in range(self.count)]
            steps = self._combine_and_gather(lanes, sources, totals, chunk)
            return [Repeat(windows, [Code.ROUND, *steps]), Code.CONFIRM]
        chunk, windows = self._cut(lanes, cells=1)
        combine = self._finish(sources, targets, stop - start, chunk)
        window: list[Step] = [Code.START_WRITING, Code.CONFIRM, combine, Code.STOP_WRITING]
        return [Repeat(windows, window), *SYNCHRONIZE, Code.CONFIRM]

    def _lanes(self, count: int) -> Sequence[Share]:
        """Who combines what: the shares of a reduce-scatter, or else ``count`` equal runs of whole
        cache lines, whose owners are evenly spaced."""
        if self.shares and len(self.shares) > 1:
            return self.shares
        length = whole_lines(-(-self.nbytes // count)) // self.work.itemsize
        bounds = [min(self.size, at * length) for at in range(count + 1)]
        return [Share(at * self.count // count, *bounds[at : at + 2]) for at in range(count)]

    def _combine_and_gather(
        self, lanes: Sequence[Share], sources: Sequence[Span], totals: Sequence[Span], chunk: int
    ) -> list[Step]:
        """Combine this member's lane from ``sources``.

        Then copy the other lanes that it keeps from ``totals``.
        """
        is_gathered, steps = lanes is not self.shares, list[Step]()
        for lane, total in zip(lanes, totals, strict=True):
            if lane.member == self.rank:
                is_wanted = is_gathered and self.kept.keys() - {self.rank}
                targets = ([total] if is_wanted else []) + self._out_for(lanes, lane)
                steps.append(self._finish(sources, targets, lane.stop - lane.start, chunk))
        return [*steps, *SYNCHRONIZE, *self._gather(lanes, totals, chunk)] if is_gathered else steps

    def _ring(self) -> list[Step]:
        lanes = self._lanes(tuning.lanes(self.nbytes, self.count, self.segment.cores))
        chunk, windows = self._cut(lanes, cells=len(lanes))
        totals = [self._cell(at, chunk) for at in range(len(lanes))]
        outs = [self._out_for(lanes, lane) for lane in lanes]
        steps = self._round_the_ring(lanes, totals, outs, chunk)
        return [Repeat(windows, [Code.ROUND, *steps, *self._gather(lanes, totals, chunk)])]

    def accumulate(self) -> list[Step]:
        """The ring's first half alone, into an ``out`` that all members share."""
        lanes = self._lanes(tuning.lanes(self.nbytes, self.count, self.segment.cores))
        totals = [self.out.at(lane.start) for lane in lanes]
        return self._round_the_ring(lanes, totals, [[]] * len(lanes), self.size)

    def _round_the_ring(
        self, lanes: Sequence[Share], totals: Sequence[Span], outs: list[list[Span]], chunk: int
    ) -> list[Step]:
        """Each member adds its input straight into each lane's total, the lane's owner last."""

        def position(member: int, at: int) -> int:
            return (member - lanes[at].member - 1) % self.count

        def order(member: int) -> list[int]:
            return sorted(range(len(lanes)), key=lambda at: position(member, at))

        before, steps = (self.rank - 1) % self.count, list[Step]()
        its_order = order(before)
        for taken, at in enumerate(order(self.rank)):
            (owner, start, stop), total = lanes[at], totals[at]
            sources = [self.x.at(start)]
            if position(self.rank, at):
                steps.append(Wait(before, its_order.index(at) + 1 - taken))
                sources.insert(0, total)
            combine = self._finish(sources, [total, *outs[at]], stop - start, chunk)
            if owner != self.rank:
                combine = combine._replace(targets=[total], divides=False)
            steps += combine, Code.SIGNAL
        return [*steps, Code.WAIT_ALL]

    def _gather(self, lanes: Sequence[Share], totals: Sequence[Span], chunk: int) -> list[Step]:
        """Copy the totals that this member keeps of other members' lanes."""
        return [
            self._move(total, out, lane.stop - lane.start, chunk)
            for lane, total in zip(lanes, totals, strict=True)
            for out in self._out_for(lanes, lane)
            if lane.member != self.rank
        ]

    def _out_for(self, lanes: Sequence[Share], lane: Share) -> list[Span]:
        """Where this member keeps a lane's result, if it does."""
        if lanes is self.shares:
            return [self.out] if lane.member == self.rank else []
        return [self.out.at(lane.start)] if self.rank in self.kept else []

    def _cut(self, lanes: Sequence[Share], cells: int) -> tuple[int, int]:
        """The elements of a lane in one window, and the number of windows."""
        longest = max(1, *(stop - start for _, start, stop in lanes))
        most = tuning.window_bytes(self.count, self.segment.has_cores) // cells // LINE * LINE
        windows = -(-longest * self.work.itemsize // most)
        chunk_bytes = whole_lines(-(-longest * self.work.itemsize // windows))
        return chunk_bytes // self.work.itemsize, windows

    def _cell(self, index: int, length: int) -> Span:
        offset = self.segment.block + index * whole_lines(length * self.work.itemsize)
        return Span(AREA, offset, self.work)

    def _move(self, source: Span, target: Span, count: int, chunk: int = 0) -> Combine:
        return Combine([source], [target], count, chunk or count, self.work)

    def _finish(
        self, sources: Sequence[Span], targets: Sequence[Span], count: int, chunk: int
    ) -> Combine:
        is_mean = self.rule.op == "mean"
        return Combine(sources, targets, count, chunk, self.work, self.rule.combine, is_mean)
