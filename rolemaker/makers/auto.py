"""Choosing the role maker from how the process was started."""

from rolemaker.layout import LayoutSpec
from rolemaker.makers import joining
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.mpi import LoneRoleMaker, MPIRoleMaker
from rolemaker.settings import variable


def init(
    layout: LayoutSpec = None,
    *,
    timeout: float | None = None,
    join_timeout: float | None = None,
    transport: str = "auto",
    warn_after: float | None = None,
) -> RoleMakerBase:
    """Join the job that this process was started in, and return its connected role maker.

    Roles come from ``$ROLEMAKER_LAYOUT``, else ``layout``, else all are workers. A process that
    no launcher started is one worker. The keywords are those of ``RoleMakerBase``.
    """
    kind = MPIRoleMaker if joining.has_mpi_world() else LoneRoleMaker
    maker = kind(
        variable("ROLEMAKER_LAYOUT") or layout,
        timeout=timeout,
        join_timeout=join_timeout,
        transport=transport,
        warn_after=warn_after,
    )
    maker.connect()
    return maker
