"""Finding the MPI world that a plan's processes share."""

import os

from rolemaker import network
from rolemaker.cluster import mpirun
from rolemaker.control import ending
from rolemaker.control.link import Link
from rolemaker.endpoint import Endpoint
from rolemaker.errors import ConfigError
from rolemaker.mpi import runtime
from rolemaker.plan import Plan
from rolemaker.settings import Settings


def has_mpi_world() -> bool:
    """Whether a launcher has given this process an MPI world. Starts nothing."""
    if runtime.belongs_to_parent():
        return False
    return mpirun.is_present(os.environ) or runtime.running_size() > 1


def link_for(settings: Settings, plan: Plan, rank: int) -> Link:
    if has_mpi_world():
        return ending.open_link(settings, runtime.start(settings.join_timeout), rank)
    if plan.size == 1:
        return Link(settings)
    raise ConfigError(
        f"The roles are {plan.summary()}, but this process was started alone. "
        f"Start the job with 'mpirun -n {plan.size}'."
    )


def address_for(plan: Plan) -> str:
    """This host's address, judged by where the plan says that the others are."""
    is_spread = any(not Endpoint.parse(text).is_loopback for text in plan.endpoints if text)
    return network.own_address(shared_with_other_hosts=is_spread)
