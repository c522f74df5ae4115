"""Choosing the role maker from how the process was started."""

import os
from typing import Any

from rolemaker.bootstrap import connect
from rolemaker.cluster import detection
from rolemaker.makers import env
from rolemaker.makers.base import OnFailure, RoleMakerBase, Transport
from rolemaker.makers.mpi import MPIRoleMaker
from rolemaker.roles.layout import LayoutSpec
from rolemaker.settings import LAYOUT, variable


def init(
    layout: LayoutSpec = None,
    *,
    timeout: float | None = None,
    join_timeout: float | None = None,
    transport: Transport = "auto",
    warn_after: float | None = None,
    rendezvous: str | None = None,
    on_failure: OnFailure | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> RoleMakerBase:
    """Join the job that this process was started in, and return its connected role maker.

    Roles come from the launcher if it gives them, else from ``$ROLEMAKER_LAYOUT``, else ``layout``,
    else all are workers. A process that no launcher started is one worker. The keywords are those
    of ``RoleMakerBase``.
    """
    options: dict[str, Any] = {
        "timeout": timeout,
        "join_timeout": join_timeout,
        "transport": transport,
        "warn_after": warn_after,
        "rendezvous": rendezvous,
        "on_failure": on_failure,
        "trace": trace,
    }
    info = connect.launch_info()
    maker: RoleMakerBase
    if info and detection.source_of(info).brings_mpi_world:
        maker = MPIRoleMaker(variable(LAYOUT) or layout, **options)
    else:
        maker = env.EnvRoleMaker(info.source if info else "none", layout, **options)
    maker.connect()
    return maker
