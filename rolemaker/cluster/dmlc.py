"""``DMLC_*``, as ps-lite, MXNet and BytePS use them. World order: workers, then servers."""

from collections.abc import Mapping

from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import Variables, c10d_url
from rolemaker.roles.plan import Plan, Role


def _read(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "DMLC")
    if not found.has("DMLC_ROLE", "DMLC_NUM_WORKER", "DMLC_NUM_SERVER", "DMLC_PS_ROOT_URI"):
        return None
    role = found.role("DMLC_ROLE", among=("worker", "server", "scheduler"), required=True)
    workers = found.number("worker count", "DMLC_NUM_WORKER", low=1, required=True)
    servers = found.number("server count", "DMLC_NUM_SERVER", required=True)
    root = found.address("rendezvous", "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT", required=True)
    if role == Role.SERVER and servers == 0:
        found.reject("server count", "0", "It must count this server.")
    found.check()
    assert role and workers and servers is not None
    plan = Plan([Role.WORKER] * workers + [Role.SERVER] * servers)
    if role == "scheduler":
        return LaunchInfo(
            size=1,
            rank=0,
            role=role,
            plan=Plan([role]),
            rendezvous=c10d_url(root),
            serves=plan.size,
            is_outsider=True,
            evidence=found.evidence,
        )
    ranks = plan.ranks(role)
    if found.has(own_id := f"DMLC_{role.upper()}_ID"):
        index = found.number("index", own_id, below=len(ranks))
        rank = None if index is None else ranks[index]
    else:  # a task id counts across roles; without one, the rendezvous assigns the rank
        rank = found.number("rank", "DMLC_TASK_ID", low=ranks[0], below=ranks[-1] + 1)
    found.check()
    # Whichever process on the root's host comes first hosts the store.
    meeting = c10d_url(root) + "?host=any"
    return LaunchInfo(plan.size, rank, role, plan, rendezvous=meeting, evidence=found.evidence)


SOURCE = Source(
    "dmlc",
    _read,
    sizes=("DMLC_NUM_WORKER",),
    others=("DMLC_*",),
    identifiers=("DMLC_ROLE",),
    is_set_per_host=True,
)
