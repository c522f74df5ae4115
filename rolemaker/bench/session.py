"""A whole run of the command on one rank: measure each point, and show the rows as they come."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from rolemaker._util.wording import listed
from rolemaker.bench import copy_limit, gloo, groups, machine, noise, report
from rolemaker.bench.options import Options
from rolemaker.bench.sweep import Row, Sweep
from rolemaker.collectives.group import Group, context_of
from rolemaker.makers.base import RoleMakerBase

SHOW_PROGRESS = "ROLEMAKER_BENCH_PROGRESS"  # set for the ranks of -n, whose stderr is a pipe


def run(
    job: RoleMakerBase,
    everyone: Group,
    points: Sequence[tuple[str, int]],
    options: Options,
    *,
    split: int | str | None,
    with_gloo: bool,
    shows_table: bool,
    command: str,
) -> tuple[dict[str, Any], list[Row]]:
    """Measure ``points``; return the run's facts and rows. All of ``everyone`` must call this."""
    facts = machine.describe(job, everyone)
    subgroups = groups.subgroups(everyone.members, split, job.plan, context_of(everyone).places)
    groups.check_pairs([name for name, _ in points], subgroups)
    subgroup, is_first = subgroups[everyone.rank], everyone.rank == 0
    group = everyone.split(subgroup, name=subgroup) or everyone
    shows_table = shows_table and is_first
    shows_progress = is_first and (sys.stderr.isatty() or SHOW_PROGRESS in os.environ)
    # torch has one default process group, so Gloo cannot stand beside several of ours.
    with gloo.over(job, group, with_gloo and not split) as dist:
        sweep = Sweep(group, options, everyone, dist, copy_limit.best_rate(group))
        facts["transport"] = listed(dict.fromkeys(everyone.all_gather(group.transport)))
        facts["torch"] = getattr(sys.modules.get("torch"), "__version__", None)
        facts |= {key: getattr(options, key) for key in ("dtype", "op", "arrays", "out")}
        facts["command"] = command
        if shows_table:
            print(report.header(facts), flush=True)
        table, meter = report.Table(), noise.LoadMeter(everyone)
        for at, (name, size) in enumerate(points):
            if shows_progress:
                _say(f"[{at + 1}/{len(points)}] {name} {size}\r")
            row = sweep.measure(name, size) | {"subgroup": subgroup}
            rows = [each for each in everyone.all_gather(row if group.rank == 0 else None) if each]
            if shows_progress:
                _say("\x1b[K")
            text = table.add(rows, is_last=at + 1 == len(points) or points[at + 1][0] != name)
            if shows_table:
                print(text, flush=True)
        facts["noise"] = noise.warning(table.rows, meter.read())
    if is_first and facts["noise"]:
        _say(
            f"rolemaker: warning: the machine is noisy: {facts['noise']}. Stop other work, or "
            "raise --seconds or --iterations.\n"
        )
    return facts, table.rows


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
