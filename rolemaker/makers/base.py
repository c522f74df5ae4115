"""The public base of all role makers: ``RoleMaker``, with Paddle's forms laid over it."""

import os
from typing import Literal

from rolemaker.makers.paddle_forms import PaddleForms
from rolemaker.settings import Settings

Transport = Literal["auto", "mpi"]
OnFailure = Literal["abort", "continue"]


class RoleMakerBase(PaddleForms):
    """Gives a process its role and its groups. A subclass implements ``assign`` or, as in Paddle,
    a ``generate_role`` that sets ``_role``, ``_current_id`` and the endpoint lists.

    ``timeout`` is the default deadline of every wait, in seconds (none unless set).
    ``join_timeout`` limits connecting (300). A wait longer than ``warn_after`` (60) logs who has
    not come. ``transport="mpi"`` turns shared memory off. Outside ``mpirun`` the processes meet at
    ``rendezvous``, a URL such as ``c10d://host:port``, else where their launcher or plan suggests.
    With ``on_failure="continue"`` a process that fails counts as having left, and the job goes on.
    ``trace`` names a file that gets a timeline of every process's calls when the job ends.
    """

    def __init__(
        self,
        *,
        timeout: float | None = None,
        join_timeout: float | None = None,
        transport: Transport = "auto",
        warn_after: float | None = None,
        rendezvous: str | None = None,
        on_failure: OnFailure | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(
            Settings.read(
                timeout, join_timeout, transport, warn_after, rendezvous, on_failure, trace
            )
        )
