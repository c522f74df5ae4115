"""Launchers that bring an MPI world: Open MPI, Hydra, whatever speaks PMI or PMIx, and vendors'."""

from collections.abc import Mapping

from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import Variables
from rolemaker.settings import count

# Each launcher's variable for the rank and, if it has one, for the size.
_RANKS_AND_SIZES = {
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMI_ID": "",  # Hydra, when it gives a port in place of a socket
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",  # MVAPICH's mpirun_rsh
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",  # IBM's jsrun
    "FLUX_TASK_RANK": "FLUX_JOB_SIZE",
    "HOROVOD_RANK": "HOROVOD_SIZE",
    "PMIX_RANK": "",
    "PALS_RANKID": "",  # HPE's mpiexec, and srun --mpi=cray_shasta
    "ALPS_APP_PE": "",  # Cray's aprun
}
_SIZES = tuple(filter(None, _RANKS_AND_SIZES.values()))


def _read(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "the MPI launcher")
    for rank_name, size_name in _RANKS_AND_SIZES.items():
        if found.has(rank_name, size_name):
            size = found.number("size", size_name, low=1)
            rank = found.number("rank", rank_name, below=size)
            found.check()
            return LaunchInfo(size, rank, evidence=found.evidence)
    return None


SOURCE = Source(
    "mpirun",
    _read,
    ranks=tuple(_RANKS_AND_SIZES),
    sizes=(*_SIZES, "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"),
    others=(
        *("PMI_*", "PMIX_*", "OMPI_COMM_WORLD_*", "MPI_LOCAL*", "HYDI_*"),
        # These make a library choose the outer launcher's protocol.
        *("I_MPI_PMI", "I_MPI_PMI_LIBRARY", "SLURM_MPI_TYPE", "MPIR_CVAR_PMI_VERSION"),
    ),
    kept=("PMIX_MCA_*",),
    identifiers=("PMIX_NAMESPACE", "PMI_FD", "PMI_PORT"),
    from_command=(*_RANKS_AND_SIZES, *_SIZES),
    brings_mpi_world=True,
)


def stated_sizes(env: Mapping[str, str]) -> dict[str, int]:
    """The job's size by variable. Nested launchers may each have left one."""
    return {name: size for name in _SIZES if (size := count(name, env))}


def contradiction(env: Mapping[str, str], world_size: int) -> str | None:
    """``NAME=value`` of a launcher's variable that contradicts an MPI world of ``world_size``.

    None if there is none, or if another launcher's variables agree with that world. A rank need
    only be below the size, since Cray's MPI can be told to reorder ranks.
    """
    misfits = []
    for rank_name, size_name in _RANKS_AND_SIZES.items():
        rank, size = count(rank_name, env), count(size_name, env)
        if size not in (None, world_size):
            misfits.append(f"{size_name}={size}")
        elif (rank or 0) >= world_size:
            misfits.append(f"{rank_name}={rank}")
        elif size or (rank is not None and not misfits):
            return None
    return misfits[0] if misfits else None
