"""Finding the MPI world that a job's processes share, or forming one."""

import os

from rolemaker import cluster, network
from rolemaker.cluster import LaunchInfo, mpirun
from rolemaker.control import ending
from rolemaker.control.link import Link
from rolemaker.endpoint import Endpoint
from rolemaker.errors import ConfigError
from rolemaker.mpi import lineage, runtime
from rolemaker.plan import Plan
from rolemaker.settings import Settings


def has_mpi_world() -> bool:
    """Whether a launcher has given this process an MPI world. Starts nothing."""
    if runtime.belongs_to_parent():
        return False
    return mpirun.detect(os.environ) is not None or runtime.running_size() > 1


def refuse_other_launchers() -> None:
    """MPI alone would make each process of such a launcher a world of one."""
    info = cluster.detect(os.environ)
    if info and info.size != 1:
        raise ConfigError(
            f"The source {info.source!r} started {info.size} processes, but gave them no MPI "
            "world. Use rolemaker.init(layout), which forms one, or start the job with mpirun."
        )


def link_for(settings: Settings, info: LaunchInfo) -> Link:
    """Connect the processes that ``info`` describes. The link's ranks are those of the job."""
    rank = info.rank
    if info.is_outsider or not _uses_launchers_world(info):
        if info.size == 1 and info.serves <= 1:
            return Link(settings)
        from rolemaker.makers import forming  # a job under mpirun needs none of it

        if info.serves:
            forming.serve_store(settings, info)
            return Link(settings)
        rank = forming.form_world(settings, info)
    world = runtime.start(settings.join_timeout)
    if rank is None:  # within a role, MPI's ranks break the tie
        rank = info.plan.ranks(info.role)[0] if info.plan and info.role else world.rank
    return ending.open_link(settings, world, rank)


def _uses_launchers_world(info: LaunchInfo) -> bool:
    """An MPI launcher's variables may be those of an outer job, as for torchrun inside srun."""
    if info.source == "none" or not has_mpi_world():
        return False
    if info.source == "mpirun" or runtime.running_size() > 1:
        return True
    if lineage.has_lost_pmi_socket():
        return False
    sizes = mpirun.stated_sizes(os.environ).values()
    if info.source and sizes and info.size not in sizes:
        raise ConfigError(
            f"The source {info.source!r} says that the job has {info.size} processes, but an MPI "
            f"launcher says {max(sizes)}. To follow that one, set ROLEMAKER_LAUNCHER=mpirun; "
            "otherwise unset its variables."
        )
    return bool(sizes) or info.source != "torchrun"


def address_for(plan: Plan) -> str:
    """This host's address, judged by where the plan says that the others are."""
    stated = (Endpoint.parse(text) for text in plan.endpoints if text)
    remote = next((endpoint for endpoint in stated if not endpoint.is_loopback), None)
    return network.own_address(remote is not None)
