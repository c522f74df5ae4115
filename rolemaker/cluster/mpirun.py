"""Launchers that bring an MPI world: Open MPI, Hydra, and whatever speaks PMI or PMIx."""

from collections.abc import Mapping

from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.variables import Variables
from rolemaker.settings import variable
from rolemaker.text import is_count

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def detect(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "the MPI launcher")
    if not found.has(*RANK_VARIABLES, *_SIZE_VARIABLES):
        return None
    size = found.number("size", *_SIZE_VARIABLES, low=1)
    rank = found.number("rank", *RANK_VARIABLES, below=size)
    found.check()
    return LaunchInfo(size, rank, evidence=found.evidence)


def stated_sizes(env: Mapping[str, str]) -> dict[str, int]:
    """The job's size by variable. Nested launchers may each have left one."""
    values = {name: variable(name, env) or "" for name in _SIZE_VARIABLES}
    return {name: int(value) for name, value in values.items() if is_count(value)}
