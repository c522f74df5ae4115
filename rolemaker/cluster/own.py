"""rolemaker's own variables: for ``rolemaker launch``, starting by hand, and Kubernetes Jobs."""

from collections.abc import Mapping

from rolemaker._util.text import is_count, split_list
from rolemaker.cluster import backup, mpirun
from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import MOST_PROCESSES, Variables
from rolemaker.errors import ConfigError
from rolemaker.roles.plan import Plan


def _read(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "rolemaker")
    if not found.has("ROLEMAKER_RANK", "ROLEMAKER_SIZE", "ROLEMAKER_ROLES", "ROLEMAKER_ROLE"):
        return None
    found = Variables(backup.restored(env, "ROLEMAKER_ENDPOINTS"), "rolemaker")
    plan = _plan(found)
    has_roles = found.has("ROLEMAKER_ROLES")
    size = found.number("size", "ROLEMAKER_SIZE", low=1, required=not has_roles)
    if plan and size not in (None, plan.size):
        found.reject("size", str(size), f"ROLEMAKER_ROLES adds up to {plan.size}.")
    size = plan.size if plan else size
    role = found.role("ROLEMAKER_ROLE")
    names: tuple[str, ...] = ("ROLEMAKER_RANK", *mpirun.SOURCE.ranks, "JOB_COMPLETION_INDEX")
    if has_roles and role:  # the rendezvous, or MPI's order, supplies a rank of that role
        names = names[:1]
    rank = found.number("rank", *names, below=size)
    if not found.has(*names) and not (has_roles and role):
        found.problem("ROLEMAKER_RANK is not set. It gives the rank.")
    if plan and role and role not in (plan.roles if rank is None else [plan.roles[rank]]):
        found.reject("role", role, "ROLEMAKER_ROLES does not give it to this process.")
    endpoint = found.endpoint("endpoint", "ROLEMAKER_ENDPOINT")
    endpoints = found.endpoints("endpoints", "ROLEMAKER_ENDPOINTS")
    if endpoints and size not in (None, len(endpoints)):
        found.problem(f"ROLEMAKER_ENDPOINTS lists {len(endpoints)}. Give one for each of {size}.")
    found.check()
    listed = tuple(endpoints) if endpoints else None
    return LaunchInfo(size, rank, role, plan, listed, endpoint, evidence=found.evidence)


def _plan(found: Variables) -> Plan | None:
    """The plan in ``ROLEMAKER_ROLES``, such as ``server:2,worker:6``. A role may recur."""
    text = found.text("roles", "ROLEMAKER_ROLES")
    if text is None:
        return None
    runs = [[part.strip() for part in item.partition(":")] for item in split_list(text)]
    if not all(is_count(count) for *_, count in runs):
        found.reject("roles", text, "Write counts, such as 'server:2,worker:6'.")
    elif sum(int(count) for *_, count in runs) > MOST_PROCESSES:
        found.reject("roles", text, f"A job has at most {MOST_PROCESSES} processes.")
    else:
        try:
            return Plan([role for role, _, count in runs for _ in range(int(count))])
        except ConfigError as error:
            found.reject("roles", text, error)
    return None


SOURCE = Source(
    "rolemaker",
    _read,
    ranks=("ROLEMAKER_RANK",),
    sizes=("ROLEMAKER_SIZE",),
    others=(
        *("ROLEMAKER_RANK_*", "ROLEMAKER_ROLE*", "ROLEMAKER_ENDPOINT*", "ROLEMAKER_RENDEZVOUS"),
        *("ROLEMAKER_LAUNCHER", "ROLEMAKER_RESTART_COUNT", "ROLEMAKER_COORDINATOR"),
    ),
    identifiers=("ROLEMAKER_RENDEZVOUS",),
)
