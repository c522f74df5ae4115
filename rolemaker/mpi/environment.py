"""Hiding an MPI launcher's variables where its world is not the one to join."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from rolemaker import cluster
from rolemaker.cluster import LaunchInfo, detection, mpirun
from rolemaker.errors import ConfigError
from rolemaker.mpi import library


def usable() -> Mapping[str, str]:
    """This process's environment, without the variables of an MPI world that is out of reach.

    srun offers PMIx at many sites, which MPICH's wheel cannot join. Slurm's own variables say as
    much about the process, so a world can be formed from those.
    """
    env = os.environ
    with contextlib.suppress(ConfigError):  # detection will raise it, if it matters
        mpi_info = mpirun.SOURCE.read(env)
        if mpi_info and not library.can_reach_launcher(env):
            rest = without_mpi_launcher()
            other = cluster.detect(rest)
            if other and _can_stand_in(other, mpi_info):
                return rest
    return env


def _can_stand_in(other: LaunchInfo, mpi_info: LaunchInfo) -> bool:
    """Whether ``other`` describes this process well enough to replace the MPI launcher's."""
    if detection.source_of(other).is_set_by_scripts and other.size != 1:
        return True  # the launcher's task has started processes of its own
    return mpi_info.rank in (None, other.rank) and mpi_info.size in (None, other.size)


def without_mpi_launcher() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not mpirun.SOURCE.owns(name)}


@contextlib.contextmanager
def replaced_by(env: Mapping[str, str]) -> Iterator[None]:
    """Use ``env`` as the environment during the block. Other variables set meanwhile stay."""
    before = dict(os.environ)
    changed = [name for name in {*before, *env} if before.get(name) != env.get(name)]

    def copy_from(values: Mapping[str, str]) -> None:
        for name in changed:
            if name in values:
                os.environ[name] = values[name]
            else:
                os.environ.pop(name, None)

    copy_from(env)
    try:
        yield
    finally:
        copy_from(before)
