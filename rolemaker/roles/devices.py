"""Which process uses which GPU. The launcher and the role makers follow this one rule."""

from collections.abc import Sequence

from rolemaker.roles.plan import Plan, Role

SELECTED_GPUS = "FLAGS_selected_gpus"  # Paddle's


def dealt(plan: Plan | None, neighbours: Sequence[int], rank: int, gpus: int) -> int | None:
    """The GPU of ``rank``, or None. The host's ranks, ``neighbours``, take the GPUs in turn.

    Servers get none. With no plan, no rank counts as a server.
    """
    users = [each for each in neighbours if plan is None or plan.roles[each] != Role.SERVER]
    return users.index(rank) % gpus if gpus and rank in users else None
