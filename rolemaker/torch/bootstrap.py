"""Starting torch.distributed over a group's members."""

import collections
import datetime
import math
import os
from typing import Any, Literal

import torch.distributed as dist

from rolemaker._util.digests import digest
from rolemaker.collectives.group import Group, context_of
from rolemaker.errors import ConfigError, MismatchError
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.settings import seconds
from rolemaker.torch.process_group import NAME, ProcessGroup
from rolemaker.torch.store import MessageStore

_BACKENDS = (NAME, "gloo", "nccl")

_exported: dict[str, str] = {}  # variables that were set here, and so are not the user's choice


def init_process_group(
    group: Group,
    backend: Literal["rolemaker", "gloo", "nccl"] = "rolemaker",
    timeout: float | datetime.timedelta | None = None,
) -> None:
    """Make ``group`` torch.distributed's default group. Every member calls this, and nobody else.

    "gloo" and "nccl" start torch's own backend over the same members. ``timeout`` limits each
    call; by default the limit is the job's, or torch's for a backend of torch's.
    """
    _check_arguments(group, backend)
    if isinstance(timeout, datetime.timedelta):
        timeout = timeout.total_seconds()
    limit = None if timeout is None else seconds(timeout)
    _check_all_chose(group, backend, limit)
    # A group of our own keeps torch's calls and tags apart from the user's.
    own = group.split(0, name=f"torch({group.name})", timeout=limit)
    assert own
    host = _own_host(own)
    if interface := network.interface_of(host):
        _export("GLOO_SOCKET_IFNAME", interface)  # new_group(backend="gloo") reads it too
        if backend == "nccl":
            _export("NCCL_SOCKET_IFNAME", f"={interface}")
    factory = _Factory(own, limit)
    dist.Backend.register_backend(NAME, factory, extended_api=True, devices=["cpu", "cuda"])
    store, torch_limit = factory.store, None
    if backend != NAME:
        # Close our group here, since torch never would. The factory needs only its list of members.
        with own:
            store, torch_limit = _tcp_store(own, host, limit), _as_timedelta(limit)
    dist.init_process_group(
        backend, store=store, rank=own.rank, world_size=own.size, timeout=torch_limit
    )


def _check_arguments(group: Group, backend: str) -> None:
    if not isinstance(group, Group):
        raise ConfigError(f"group is {group!r:.80}. Pass a rolemaker group, such as job.workers.")
    if backend not in _BACKENDS:
        raise ConfigError(f"backend is {backend!r}. Use one of: {', '.join(_BACKENDS)}.")
    if backend != NAME and not dist.is_backend_available(backend):
        raise ConfigError(
            f"This build of torch has no {backend}. Install one that has, or use backend={NAME!r}."
        )
    if dist.is_initialized():
        raise ConfigError(
            "torch.distributed already has a default group. Drop the other init_process_group, "
            "or call torch.distributed.destroy_process_group() first."
        )


def _check_all_chose(group: Group, backend: str, timeout: float | None) -> None:
    chosen = dict(zip(group.members, group.all_gather(backend, timeout=timeout), strict=True))
    if any(each != backend for each in chosen.values()):
        raise MismatchError(
            f"{group.name}: members disagree in init_process_group\n"
            f"{context_of(group).roster.table(chosen)}\nPass the same backend on every member."
        )


class _Factory:
    """What torch calls for the default group, and for each ``new_group`` on its members only."""

    def __init__(self, world: Group, timeout: float | None) -> None:
        self._world, self._timeout = world, timeout
        self._made = collections.Counter[tuple[int, ...]]()
        self.store = MessageStore(world, timeout)  # held here: torch keeps only its C++ half

    def __call__(self, request: Any, options: object) -> ProcessGroup:
        world, ranks = self._world, tuple(request.global_ranks_in_group)
        # Ignore torch's default of 30 minutes: a wait that has a time limit is never reported as a
        # deadlock.
        is_chosen = request.timeout != dist.constants.default_pg_timeout
        timeout = request.timeout.total_seconds() if is_chosen else self._timeout
        if not ranks:
            return ProcessGroup(world, timeout)
        self._made[ranks] += 1  # all these members count alike, whatever other groups they made
        shown = ", ".join(map(str, ranks if len(ranks) <= 8 else (*ranks[:6], "...", ranks[-1])))
        key = f"{digest(ranks)}.{self._made[ranks]}"
        return ProcessGroup(_subgroup(world, f"{world.name}[{shown}]", key, ranks), timeout)


def _subgroup(parent: Group, name: str, key: str, ranks: tuple[int, ...]) -> Group:
    """As ``split``, but the members know each other already, so nobody else takes part."""
    members = [parent.members[rank] for rank in ranks]
    key = f"{parent._key}/{key}"
    group = Group(name, key, members, parent._plan, parent._world_rank, parent._connect)
    parent._splits = [*filter(Group._is_needed, parent._splits), group]
    return group


def _own_host(group: Group) -> str:
    """Where the other members can reach this one: on loopback, if all share its host."""
    context = context_of(group)
    is_spread = len({context.places[rank].host for rank in group.members}) > 1
    endpoint = group._plan.endpoints[context.rank] if is_spread else None
    return Endpoint.parse(endpoint).host if endpoint else network.own_address(is_spread)


def _export(name: str, value: str) -> None:
    if os.environ.get(name) in (None, "", _exported.get(name)):
        os.environ[name] = _exported[name] = value


def _tcp_store(group: Group, host: str, timeout: float | None) -> Any:
    """Start a ``TCPStore`` on member 0, for Gloo or NCCL.

    ``MessageStore`` would not do: NCCL polls its store from a thread until the process ends.
    """
    descriptor, port = None, 0
    if group.rank == 0:  # left to itself, torch would listen on every interface
        *unused, listener = network.listen(Endpoint(host, 0), or_own_address=True)
        for each in unused:
            each.close()
        port, descriptor = listener.getsockname()[1], listener.detach()
    host, port = group.broadcast((host, port), timeout=timeout)
    limit = _as_timedelta(timeout) or dist.constants.default_pg_timeout
    return dist.TCPStore(
        host, port, group.size, group.rank == 0, limit, master_listen_fd=descriptor
    )


def _as_timedelta(timeout: float | None) -> datetime.timedelta | None:
    if timeout is None:
        return None
    return datetime.timedelta(days=365) if timeout == math.inf else datetime.timedelta(0, timeout)
