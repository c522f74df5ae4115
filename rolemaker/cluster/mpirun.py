"""Launchers that bring an MPI world: Open MPI, Hydra, and whatever speaks PMI or PMIx."""

from collections.abc import Mapping

from rolemaker.settings import variable
from rolemaker.text import is_count

RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def is_present(env: Mapping[str, str]) -> bool:
    return any(variable(name, env) for name in RANK_VARIABLES + _SIZE_VARIABLES)


def stated_sizes(env: Mapping[str, str]) -> dict[str, int]:
    """The job's size by variable. Nested launchers may each have left one."""
    values = {name: variable(name, env) or "" for name in _SIZE_VARIABLES}
    return {name: int(value) for name, value in values.items() if is_count(value)}
