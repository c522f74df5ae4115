"""Cutting a group into several, to be measured at once."""

from collections import Counter
from collections.abc import Sequence

from rolemaker._util.wording import counted, plural
from rolemaker.bench.options import POINT_TO_POINT
from rolemaker.errors import ConfigError
from rolemaker.roles.layout import Place
from rolemaker.roles.plan import Plan


def subgroups(
    members: Sequence[int], split: int | str | None, plan: Plan, places: Sequence[Place]
) -> list[str | None]:
    """The name of each member's subgroup. ``split`` is a count, "role", "node" or None."""
    if isinstance(split, int):
        if split > len(members):
            raise ConfigError(
                f"--split is {split}, but there are only {counted('rank', len(members))} to "
                "split. Ask for fewer groups, or start more ranks."
            )
        return [f"group {at * split // len(members)}" for at in range(len(members))]
    if split == "role":
        roles = {rank: role for role in plan.counts for rank in plan.ranks(role)}
        return [plural(roles[rank]) for rank in members]
    if split == "node":
        hosts = list(dict.fromkeys(place.host for place in places))
        return [f"node {hosts.index(places[rank].host)}" for rank in members]
    return [None] * len(members)


def check_pairs(names: Sequence[str], subgroups: Sequence[str | None]) -> None:
    if min(Counter(subgroups).values()) < 2 and {*names} & {*POINT_TO_POINT}:
        raise ConfigError(
            "latency and bandwidth need two ranks in each group. Start more ranks, or name other "
            "--collectives."
        )
