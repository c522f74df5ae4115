"""This process's GPU, and keeping Paddle's variable in step with it."""

import os
from collections.abc import Sequence

from rolemaker._util import gpus
from rolemaker._util.text import is_count
from rolemaker.roles.devices import SELECTED_GPUS, dealt
from rolemaker.roles.plan import Plan, Role
from rolemaker.settings import variable


def choose(plan: Plan, neighbours: Sequence[int], rank: int) -> int | None:
    """This process's GPU: the one in ``FLAGS_selected_gpus`` if valid, else by the usual rule."""
    count, chosen = gpus.count(), variable(SELECTED_GPUS) or ""
    if is_count(chosen) and int(chosen) < count and plan.roles[rank] != Role.SERVER:
        return int(chosen)
    return dealt(plan, neighbours, rank, count)


def correct_launchers_choice(plan: Plan, neighbours: Sequence[int], rank: int) -> None:
    """Set ``FLAGS_selected_gpus`` anew under ``rolemaker launch``.

    The launcher assigns GPUs before the script has chosen its servers, and it knows only its own
    children, not all ranks of the host.
    """
    is_launched = variable("ROLEMAKER_RESTART_COUNT") is not None
    is_whole_job = variable("ROLEMAKER_SIZE") == str(plan.size)
    if is_launched and is_whole_job and os.environ.pop(SELECTED_GPUS, ""):
        device = dealt(plan, neighbours, rank, gpus.count())
        if device is not None:
            os.environ[SELECTED_GPUS] = str(device)
