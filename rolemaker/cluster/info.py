"""What a launcher says about one process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rolemaker.roles.plan import Plan


@dataclass(frozen=True)
class LaunchInfo:
    """The result of a launcher source. Leave out what the launcher does not tell.

    A launcher gives a whole ``plan``, or only this process's ``role``, or neither, in which case
    the layout decides. With a plan and a role but no ``rank``, the rendezvous assigns ranks.
    """

    size: int | None
    rank: int | None = None
    role: str | None = None
    plan: Plan | None = None
    endpoints: tuple[str, ...] | None = None  # by rank, unless the plan has them
    endpoint: str | None = None  # this process's own
    rendezvous: str | None = None  # where the processes meet, as a URL
    # Whether this process hosts the store. If None, rank 0 does or, without ranks, whoever can.
    hosts_store: bool | None = None
    job_id: str | None = None
    serves: int = 0  # for a process outside the job: the size of the job whose store it hosts
    is_outsider: bool = False  # no other process waits for this one
    source: str = ""
    evidence: Mapping[str, str] = field(default_factory=dict)  # the variable behind each fact
    label: str | None = None  # the launcher's word for ``role``, where it may be only a log label
