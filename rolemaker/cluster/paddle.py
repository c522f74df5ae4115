"""Paddle's launchers and its Kubernetes operator. World order: workers, servers, XPUs."""

from collections.abc import Mapping, Sequence

from rolemaker.cluster import backup
from rolemaker.cluster.info import LaunchInfo
from rolemaker.cluster.source import Source
from rolemaker.cluster.variables import Variables, c10d_url
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Plan, Role

TRAINING_ROLES: dict[str, str] = {Role.WORKER: "TRAINER", Role.SERVER: "PSERVER", Role.XPU: "XPU"}
_ROLE = ("TRAINING_ROLE", "PADDLE_TRAINING_ROLE", "PADDLE_ROLE")
_ROLE_WORDS = ("TRAINER", "PSERVER", "HETER_TRAINER", "HETER", "XPU", "COORDINATOR")
_ID, _COUNT, _WORKERS = "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS"
_LISTS = {
    Role.SERVER: ("PADDLE_PSERVERS_IP_PORT_LIST",),
    Role.XPU: (
        "PADDLE_XPU_ENDPOINTS",
        "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST",
        "PADDLE_HETER_ENDPOINTS",
    ),
    "coordinator": ("PADDLE_COORDINATOR_ENDPOINTS",),
}
_OWN_IDS = {Role.SERVER: "PADDLE_PSERVER_ID", Role.XPU: "PADDLE_XPU_ID"}


def _read(env: Mapping[str, str]) -> LaunchInfo | None:
    found = Variables(env, "Paddle")
    if not found.has(*_ROLE, _ID, _COUNT, _WORKERS, *_LISTS[Role.SERVER], *_OWN_IDS.values()):
        return None
    if not found.has("PADDLE_WORKER_ENDPOINT"):  # rpc mode has no lists
        found = Variables(backup.restored(env, _WORKERS), "Paddle")
    has_roles = any(found.has(*names) for names in _LISTS.values())
    role = found.role(*_ROLE, among=_ROLE_WORDS, required=has_roles)
    workers = found.endpoints("workers", _WORKERS)
    count = found.number("worker count", _COUNT, low=1, required=not found.has(_WORKERS))
    if workers and count not in (None, len(workers)):
        found.reject("worker count", str(count), f"{_WORKERS} lists {len(workers)}.")
    count = len(workers) if workers else count
    if has_roles or role not in (None, Role.WORKER):
        return _with_roles(found, role, workers, count)
    return _ranks_only(found, workers, count)


def _ranks_only(found: Variables, workers: list[str] | None, count: int | None) -> LaunchInfo:
    """The collective and rpc modes."""
    rank = found.number("rank", _ID, below=count, required=count != 1) or 0
    own = found.endpoint("endpoint", "PADDLE_WORKER_ENDPOINT")
    master = found.endpoint("rendezvous", "PADDLE_MASTER_ENDPOINT", "PADDLE_MASTER")
    if count != 1 and not found.has(_WORKERS, "PADDLE_MASTER_ENDPOINT", "PADDLE_MASTER"):
        found.problem(
            f"{_WORKERS} is not set. With servers, set TRAINING_ROLE and {_LISTS[Role.SERVER][0]}."
        )
    found.check()
    meeting = master or (workers and workers[0])
    return LaunchInfo(
        count,
        rank,
        endpoints=tuple(workers) if workers else None,
        endpoint=own,
        rendezvous=c10d_url(meeting) if meeting else None,
        evidence=found.evidence,
    )


def _with_roles(
    found: Variables, role: str | None, workers: list[str] | None, count: int | None
) -> LaunchInfo:
    lists = {
        name: found.endpoints(f"{name}s", *names, required=name == role) or []
        for name, names in _LISTS.items()
    }
    index = None
    if role == Role.WORKER:
        index = found.number("index", _ID, below=count, required=True)
    elif role and lists[role]:
        index = _index_in(found, role, lists[role])
    found.check()
    assert role and count and index is not None
    by_role: dict[str, Sequence[str | None]] = {Role.WORKER: workers or [None] * count, **lists}
    plan = Plan(
        [name for name, endpoints in by_role.items() for _ in endpoints],
        [endpoint for endpoints in by_role.values() for endpoint in endpoints],
    )
    rank = plan.ranks(role)[index]
    # The first rank after the workers hosts the store, since some launchers list no workers.
    host = count
    found.evidence["rendezvous"] = found.evidence[f"{plan.roles[host]}s"]
    return LaunchInfo(
        plan.size,
        rank,
        role,
        plan,
        rendezvous=c10d_url(plan.endpoints[host]),
        hosts_store=rank == host,
        evidence=found.evidence,
    )


def _index_in(found: Variables, role: str, listed: list[str]) -> int | None:
    """This process's index in ``listed``: from its role's id variable, else from its endpoint, else
    from the trainer id, which Paddle's operator gives to every role."""
    if found.has(own_id := _OWN_IDS.get(role, "")):
        return found.number("index", own_id, below=len(listed))
    own = found.address("endpoint", "POD_IP", "PADDLE_PORT")
    if own:
        known = [Endpoint.parse(text).canonical() for text in listed]
        # POD_IP may be the node's address while the list says 127.0.0.1.
        for candidate in (own.canonical(), Endpoint("127.0.0.1", own.port)):
            if candidate in known:
                found.evidence["index"] = "POD_IP and PADDLE_PORT"
                return known.index(candidate)
    if found.has(_ID):
        return found.number("index", _ID, below=len(listed))
    seen = f"is {own}, which is not in" if own else "is needed to find this process in"
    fix = f"Set {own_id}, or correct" if own_id else "Correct"
    found.problem(f"POD_IP:PADDLE_PORT {seen} {found.evidence[f'{role}s']}. {fix} them.")
    return None


def training_role(role: str) -> str:
    """The value of ``TRAINING_ROLE`` for one of our roles."""
    return TRAINING_ROLES.get(role, role.upper())


def as_collective(env: Mapping[str, str]) -> tuple[Mapping[str, str], str | None]:
    """A trainer's variables as Paddle reads them in collective mode, and a warning or None.

    That mode ignores other roles, and allows the id to be left out. The warning says that the id
    had to be guessed.
    """
    found = Variables(env, "Paddle")
    workers = found.endpoints("workers", _WORKERS)
    if not workers or found.role(*_ROLE) not in (None, Role.WORKER):
        return env, None
    other_roles = {name for names in _LISTS.values() for name in names}
    kept = {name: value for name, value in env.items() if name not in other_roles}
    if found.has(_ID) or len(workers) == 1:
        return kept, None
    if (own := found.endpoint("endpoint", "PADDLE_CURRENT_ENDPOINT")) in workers:
        return kept | {_ID: str(workers.index(own))}, None
    warning = f"{_ID} is not set, so this is worker 0 of {len(workers)}. Set it on every worker."
    return kept | {_ID: "0"}, warning


def warning_about_servers(info: LaunchInfo, env: Mapping[str, str]) -> str | None:
    """A warning where Paddle would refuse a parameter-server job's variables, but we go on."""
    found = Variables(env, "Paddle")
    if found.has(*_ROLE) and not found.has(*_LISTS[Role.SERVER]):
        return (
            f"{_LISTS[Role.SERVER][0]} is not set, so the job has no servers. Set it, or pass "
            "is_collective=True."
        )
    own = found.address("endpoint", "POD_IP", "PADDLE_PORT")
    if own and info.role in _OWN_IDS and info.evidence["index"] == _ID:
        return (
            f"POD_IP:PADDLE_PORT is {own}, which is not in {info.evidence[f'{info.role}s']}, so "
            f"{_ID} gives this {info.role}'s index. Correct them, or set {_OWN_IDS[info.role]}."
        )
    return None


SOURCE = Source(
    "paddle",
    _read,
    ranks=(_ID,),
    sizes=(_COUNT, "PADDLE_GLOBAL_SIZE"),
    others=(
        *_ROLE,
        *_LISTS[Role.XPU],
        *("PADDLE_TRAINER*", "PADDLE_PSERVER*", "PADDLE_XPU_*", "PADDLE_COORDINATOR_*"),
        *("PADDLE_GLOBAL_*", "PADDLE_LOCAL_*", "PADDLE_MASTER*", "PADDLE_GLOO_*"),
        *("PADDLE_PORT", "PADDLE_CURRENT_ENDPOINT", "PADDLE_WORKER_ENDPOINT"),
        *("PADDLE_NNODES", "PADDLE_RANK_IN_NODE", backup.PATH_VARIABLE),
    ),
    identifiers=("PADDLE_PORT", "POD_NAME"),
    node_counts=("PADDLE_NNODES",),
    from_command=("PADDLE_GLOBAL_SIZE",),
)
