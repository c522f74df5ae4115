"""Roles and checked collectives for the processes of a distributed job, on MPI."""

from rolemaker.collectives.group import Group
from rolemaker.collectives.messages import SendRequest
from rolemaker.errors import (
    ConfigError,
    LaunchError,
    MismatchError,
    NotMemberError,
    PeerError,
    RendezvousError,
    RoleMakerError,
    StallError,
)
from rolemaker.makers.auto import init
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.mpi import MPIRoleMaker, MPISymetricRoleMaker, MPISymmetricRoleMaker
from rolemaker.makers.paddle_forms import MockBarrier
from rolemaker.makers.user_defined import UserDefinedCollectiveRoleMaker, UserDefinedRoleMaker
from rolemaker.plan import Plan, Role

__version__ = "0.1.0"

__all__ = [
    "ConfigError",
    "Group",
    "LaunchError",
    "MPIRoleMaker",
    "MPISymetricRoleMaker",
    "MPISymmetricRoleMaker",
    "MismatchError",
    "MockBarrier",
    "NotMemberError",
    "PeerError",
    "Plan",
    "RendezvousError",
    "Role",
    "RoleMakerBase",
    "RoleMakerError",
    "SendRequest",
    "StallError",
    "UserDefinedCollectiveRoleMaker",
    "UserDefinedRoleMaker",
    "init",
]
