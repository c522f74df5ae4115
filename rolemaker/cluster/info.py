"""What a launcher says about one process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rolemaker.roles.plan import Plan


@dataclass(frozen=True)
class LaunchInfo:
    """The result of a launcher source. Leave out what the launcher does not tell.

    A launcher gives a whole ``plan``, or only this process's ``role``, or neither, in which case
    the layout decides. With a plan and a role but no ``rank``, the join hands out ranks.
    """

    size: int | None
    rank: int | None = None
    role: str | None = None
    plan: Plan | None = None
    endpoints: tuple[str, ...] | None = None  # by rank, unless the plan has them
    endpoint: str | None = None  # this process's own
    rendezvous: str | None = None  # where the processes meet, as a URL
    hosts_store: bool | None = None  # None: rank 0 does or, without ranks, whoever can
    job_id: str | None = None
    serves: int = 0  # outside the job, but hosts the store for this many processes
    is_outsider: bool = False  # no other process waits for this one
    source: str = ""
    evidence: Mapping[str, str] = field(default_factory=dict)  # the variable behind each fact
    label: str | None = None  # the launcher's own word for ``role``, if that may be just a name
