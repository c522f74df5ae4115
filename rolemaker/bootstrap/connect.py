"""Finding the MPI world that a job's processes share, or forming one."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rolemaker import cluster
from rolemaker.cluster import LaunchInfo, detection, mpirun
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.mpi import environment, library, lifecycle, lineage
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Plan
from rolemaker.runtime import finalize
from rolemaker.runtime.context import Context
from rolemaker.settings import LAUNCHER, Settings, variable

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def launch_info(
    source: str | None = None, env: Mapping[str, str] = os.environ
) -> LaunchInfo | None:
    """What the launcher says about this very process, or None if it was started alone."""
    if lineage.is_child_of_rank():
        return None
    if source or variable(LAUNCHER):
        return cluster.detect(env, source)
    first = detection.first_in_order(env) if lineage.descends_from_rank() else None
    if first and first.size == 1 and detection.source_of(first).was_run(env):
        return first  # whatever else speaks of several was meant for that ancestor
    info = cluster.detect(env)
    if info is None and lifecycle.running_size() > 1:  # a launcher that we do not know
        return LaunchInfo(lifecycle.running_size(), source=mpirun.SOURCE.name)
    if info and detection.source_of(info).brings_mpi_world:
        return cluster.detect(environment.usable())
    return info


def has_mpi_world() -> bool:
    """Whether a launcher has given this process an MPI world. Starts nothing."""
    if lifecycle.belongs_to_parent():
        return False
    return lifecycle.running_size() > 1 or mpirun.SOURCE.read(environment.usable()) is not None


def refuse_other_launchers() -> None:
    """MPI alone would make each process of such a launcher a world of one."""
    info = cluster.detect(environment.usable())
    if info and info.size != 1:
        raise ConfigError(
            f"The source {info.source!r} started {info.size} processes, but gave them no MPI "
            "world. Use rolemaker.init(layout), which forms one, or start the job with mpirun."
            + detection.advice(os.environ)
        )


def check_world(world: "Intracomm", info: LaunchInfo | None = None) -> None:
    """A library that cannot talk to the launcher starts each process alone, and says nothing."""
    if lifecycle.is_formed():
        return
    env = environment.usable()
    stated = mpirun.contradiction(env, world.size)
    if world.size == 1:
        info = info or launch_info()
        if info is None or info.is_outsider:
            return
        if info.size != 1:  # otherwise detection has made sure that one is meant
            stated = stated or detection.sign_of_several(env)
    if stated:
        raise ConfigError(
            f"The launcher has described this job ({stated}), but MPI's world has size "
            f"{world.size}. mpi4py loaded {library.name()}, which does not match that launcher. "
            "Use the mpirun that came with this library, or point MPI4PY_LIBMPI at the "
            f"launcher's.{detection.advice(env)}"
        )


def context_for(settings: Settings, info: LaunchInfo) -> Context:
    """Connect the processes that ``info`` describes. The context's ranks are the job's."""
    rank = info.rank
    if info.is_outsider or not _uses_launchers_world(info):
        if info.size == 1 and info.serves <= 1:
            return Context(settings)
        from rolemaker.bootstrap.world import (  # a job under mpirun needs none of it
            form_world,
            serve_store,
        )

        if info.serves:
            serve_store(settings, info)
            return Context(settings)
        try:
            rank = form_world(settings, info)
        except (ConfigError, RendezvousError) as error:
            kind = ConfigError if isinstance(error, ConfigError) else RendezvousError
            raise kind(f"{error} {detection.source_of(info).advice}".rstrip()) from error.__cause__
    world = lifecycle.start(settings.join_timeout)
    check_world(world, info)
    if rank is None:  # within a role, MPI's ranks break the tie
        rank = info.plan.ranks(info.role)[0] if info.plan and info.role else world.rank
    return finalize.open_context(settings, world, rank)


def _uses_launchers_world(info: LaunchInfo) -> bool:
    """An MPI launcher's variables may be those of an outer job, as for torchrun inside srun."""
    source = detection.source_of(info)
    if source.brings_mpi_world or lifecycle.running_size() > 1:
        return not lifecycle.belongs_to_parent()
    if not has_mpi_world() or lineage.has_lost_pmi_socket():
        return False
    sizes = mpirun.stated_sizes(os.environ).values()
    if info.size not in sizes:
        if source.was_run(os.environ) or max(sizes, default=0) == 1:
            return False
        if info.source and sizes:
            raise ConfigError(
                f"The source {info.source!r} says that the job has {info.size} processes, but an "
                f"MPI launcher says {max(sizes)}. To follow that one, set "
                "ROLEMAKER_LAUNCHER=mpirun; otherwise unset its variables."
            )
    return library.can_reach_launcher(os.environ)


def address_for(plan: Plan) -> str:
    """This host's address, judged by where the plan says that the others are."""
    stated = (Endpoint.parse(text) for text in plan.endpoints if text)
    remote = next((endpoint for endpoint in stated if not endpoint.is_loopback), None)
    return network.own_address(remote is not None)
