"""The table of where each role's time went, with the stragglers and whatever is missing."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rolemaker._util.wording import MOST_LISTED, counted, table
from rolemaker.profiling import stragglers
from rolemaker.profiling.record import Category, Record
from rolemaker.profiling.recorder import OTHER_NAMES
from rolemaker.roles.roster import Roster

_HEAD = ("role", "call", "count", "bytes", "time", "waiting", "moving")
_MOST_ROWS = 20  # for each role
_COUNT, _TIME = 0, 2  # columns of a total


def summary(records: Mapping[int, Record], roster: Roster) -> str:
    assert roster.plan
    roles, elapsed = roster.plan.roles, max(each.elapsed for each in records.values())
    rows = [_HEAD]
    for role in roster.plan.counts:
        if members := [record for rank, record in records.items() if roles[rank] == role]:
            for at, row in enumerate(_rows(members)):
                rows.append(("" if at else counted(role, len(members)), *row))
    lines = [f"{seconds(elapsed)} from connecting to the last call. Means for one process:"]
    lines.append(table(rows, right_from=2))
    found = stragglers.find(records, roles)
    for each in found[:MOST_LISTED]:
        lines.append(
            f"straggler: {roster.name(each.rank)} kept others waiting for {seconds(each.delay)}, "
            f"{each.delay / elapsed:.0%} of the run.\n"
            f"  It {'computed' if each.is_cpu_time else 'worked'} for {seconds(each.own_time)}, "
            f"its peers for {seconds(each.usual_time)}."
            + (f" Most of the difference is in {each.cause}." if each.cause else "")
        )
    for span in [] if found else list(stragglers.slow_spans(records, roles))[:MOST_LISTED]:
        lines.append(
            f"slow: {roster.name(span.rank)} takes {seconds(span.seconds)} for each {span.label}, "
            f"its peers {seconds(span.usual_seconds)}."
        )
    if missing := set(range(len(roles))) - records.keys():
        lines.append(f"No record came from {roster.name(*missing)}.")
    if any(OTHER_NAMES in kind.call for each in records.values() for kind in each.kinds):
        lines.append(f"There were too many names, so the later ones count as {OTHER_NAMES}.")
    return "\n".join(lines)


def _rows(members: Sequence[Record]) -> Iterator[tuple[str, str, str, str, str, str]]:
    """One for each kind of call, the longest first, and one for the time between calls."""
    sums: dict[tuple[str, Category], np.ndarray] = {}
    for record in members:
        for kind, total in zip(record.kinds, record.totals.tolist(), strict=True):
            key = kind.label, kind.category
            sums[key] = sums.get(key, 0) + np.array(total) / len(members)
    made = sorted((key for key in sums if sums[key][_COUNT]), key=lambda key: -sums[key][_TIME])
    for label, category in made[:_MOST_ROWS]:
        count, nbytes, time, waited = sums[label, category].tolist()
        yield (
            label if label.isprintable() else repr(label),
            f"{count:,.1f}".removesuffix(".0"),
            _size(nbytes) if nbytes else "",
            seconds(time),
            seconds(waited),
            seconds(time - waited) if category != Category.WORK else "",
        )
    if rest := made[_MOST_ROWS:]:
        yield f"({len(rest)} more)", "", "", seconds(sum(sums[key][_TIME] for key in rest)), "", ""
    own_time = sum(record.own_time for record in members) / len(members)
    yield "(own work)", "", "", seconds(own_time), "", ""


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.1f} ms"


def _size(nbytes: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"
