"""Combining what each node brings into one job, and telling each child its place in it."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rolemaker._util import cpus, gpus
from rolemaker._util.text import split_list
from rolemaker._util.wording import table
from rolemaker.cluster import paddle
from rolemaker.cluster.detection import without_identity
from rolemaker.errors import ConfigError
from rolemaker.launch.config import (
    LaunchConfig,
    local_roles,
    local_size,
)
from rolemaker.roles.devices import SELECTED_GPUS, dealt
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.layout import Layout, Place
from rolemaker.roles.plan import Plan, Role
from rolemaker.roles.roster import Roster
from rolemaker.settings import ON_FAILURE, variable
from rolemaker.store.records import decode

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_ACCELERATORS = ("/dev/nvidiactl", "/dev/kfd", "/dev/xpuctrl")


class NodeInfo(NamedTuple):
    """What one node brings to a generation."""

    host: str
    address: str
    ports: list[int]  # one for each process
    master_ports: list[int]  # for torch and for Paddle; the first node's are used
    roles: list[str] | None
    terms: str  # the options that all nodes must share
    restarts_used: int = 0  # as far as this node knows; a newcomer learns it from the others
    label: str = "default"  # torchrun's --role, where that is not a role of ours

    @classmethod
    def parse(cls, data: bytes) -> "NodeInfo":
        kinds = (str, str, list, list, list | None, str, int, str)
        info = decode(data, **dict(zip(cls._fields, kinds, strict=True)))
        return cls(*(info[name] for name in cls._fields))


def terms_of(config: LaunchConfig) -> str:
    roles = "roles by node" if local_roles(config) else "roles by script"
    roles = roles if config.layout is None else f"layout {Layout.parse(config.layout).text}"
    return f"{roles}, run mode {config.run_mode or 'by roles'}, {config.max_restarts} restarts"


class Placement:
    """All processes of one generation. Ranks follow the nodes' order."""

    def __init__(self, config: LaunchConfig, infos: Sequence[NodeInfo], node: int) -> None:
        if len({info.terms for info in infos}) > 1:
            rows = table((f"node {at} ({info.host})", info.terms) for at, info in enumerate(infos))
            raise ConfigError(f"The nodes disagree:\n{rows}\nGive all of them the same.")
        self._config, self._infos, self._node = config, infos, node
        nodes = [at for at, info in enumerate(infos) for _ in info.ports]
        first = nodes.index(node)
        self.local_ranks = range(first, first + len(infos[node].ports))
        self.endpoints = [
            str(Endpoint(info.address, port)) for info in infos for port in info.ports
        ]
        self.size, self.nodes = len(nodes), nodes  # by rank
        self._labelled_alike = [
            rank for rank, at in enumerate(nodes) if infos[at].label == infos[node].label
        ]
        self.plan: Plan | None = None
        if config.layout is not None:
            self.plan = Layout.parse(config.layout).plan(list(map(Place, nodes)))
        elif infos[0].roles:
            self.plan = Plan([role for info in infos for role in info.roles or ()])
        self.roster = Roster([infos[at].host for at in nodes], self.plan)
        has_servers = self.plan is not None and Role.SERVER in self.plan.counts
        self.run_mode = config.run_mode or ("ps" if has_servers else "collective")

    def variables(self, rank: int, restart_count: int) -> dict[str, str]:
        """The variables that tell a child its place: rolemaker's, torchrun's and Paddle's."""
        config, plan, first = self._config, self.plan, self._infos[0]
        local_rank = self.local_ranks.index(rank)
        values: dict[str, Any] = {
            "ROLEMAKER_RANK": rank,
            "ROLEMAKER_SIZE": self.size,
            "ROLEMAKER_ENDPOINTS": ",".join(self.endpoints),
            "ROLEMAKER_RESTART_COUNT": restart_count,
            "RANK": rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": len(self.local_ranks),
            "GROUP_RANK": self._node,
            "GROUP_WORLD_SIZE": len(self._infos),
            "ROLE_NAME": plan.roles[rank] if plan else self._infos[self._node].label,
            "ROLE_RANK": plan.role_rank(rank) if plan else self._labelled_alike.index(rank),
            "ROLE_WORLD_SIZE": plan.counts[plan.roles[rank]] if plan else len(self._labelled_alike),
            "MASTER_ADDR": first.address,
            "MASTER_PORT": first.master_ports[0],
            "TORCHELASTIC_RUN_ID": config.rdzv_id,
            "TORCHELASTIC_RESTART_COUNT": restart_count,
            "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            **({"ROLEMAKER_ROLES": runs_of(plan)} if plan else {}),
            **self._paddle_variables(rank, local_rank),
        }
        device = dealt(plan, self.local_ranks, rank, gpus.count({**os.environ, **config.env}))
        if device is not None:
            values[SELECTED_GPUS] = 0 if config.virtual_local_rank else device
        if config.virtual_local_rank:
            values |= {"LOCAL_RANK": 0, gpus.VISIBLE: _own_gpu(config, local_rank)}
        if config.log_dir:
            values["PADDLE_LOG_DIR"] = os.path.abspath(config.log_dir)
        return {name: str(value) for name, value in values.items()}

    def _paddle_variables(self, rank: int, local_rank: int) -> dict[str, Any]:
        first, plan, own = self._infos[0], self.plan, self.endpoints[rank]
        master = Endpoint(first.address, first.master_ports[1])
        ranks = {"PADDLE_TRAINER_ID": rank, "PADDLE_TRAINERS_NUM": self.size}
        if self.run_mode == "rpc":
            return ranks | {"PADDLE_MASTER_ENDPOINT": master, "PADDLE_WORKER_ENDPOINT": own}
        if self.run_mode == "collective" or plan is None:
            return ranks | {
                "PADDLE_MASTER": master,
                "PADDLE_TRAINER_ENDPOINTS": ",".join(self.endpoints),
                "PADDLE_CURRENT_ENDPOINT": own,
                "PADDLE_GLOBAL_RANK": rank,
                "PADDLE_GLOBAL_SIZE": self.size,
                "PADDLE_LOCAL_RANK": local_rank,
                "PADDLE_RANK_IN_NODE": local_rank,
                "PADDLE_LOCAL_SIZE": len(self.local_ranks),
                "PADDLE_NNODES": len(self._infos),
            }
        word = paddle.training_role(plan.roles[rank])
        lists = {
            name: ",".join(self.endpoints[each] for each in plan.ranks(role))
            for name, role in (
                ("PADDLE_TRAINER_ENDPOINTS", Role.WORKER),
                ("PADDLE_PSERVERS_IP_PORT_LIST", Role.SERVER),
                ("PADDLE_XPU_ENDPOINTS", Role.XPU),
            )
            if role in plan.counts
        }
        has_id = word in paddle.TRAINING_ROLES.values()
        own_id = {f"PADDLE_{word}_ID": plan.role_rank(rank)} if has_id else {}
        return {
            **lists,
            **own_id,
            "TRAINING_ROLE": word,
            "PADDLE_ROLE": word,
            "POD_IP": self._infos[self._node].address,
            "PADDLE_PORT": Endpoint.parse(own).port,
            "PADDLE_TRAINERS_NUM": len(plan.ranks(Role.WORKER)),
            "PADDLE_NNODES": len(self._infos),
        }


def _own_gpu(config: LaunchConfig, local_rank: int) -> str:
    listed = {**os.environ, **config.env}.get(gpus.VISIBLE)
    if listed is None:
        return str(local_rank)
    if local_size(config) > len(split_list(listed)):
        raise ConfigError(
            f"--virtual-local-rank needs a GPU for each of {local_size(config)} processes, but "
            f"{gpus.VISIBLE} is {listed!r}. List more, or start fewer."
        )
    return split_list(listed)[local_rank]


def runs_of(plan: Plan) -> str:
    """The value of ``ROLEMAKER_ROLES``."""
    return ",".join(f"{role}:{len(list(run))}" for role, run in itertools.groupby(plan.roles))


def inherited(config: LaunchConfig, env: Mapping[str, str]) -> dict[str, str]:
    """What children inherit: no outer launcher's variables, and a fair share of the cores."""
    kept = without_identity(env) | dict(config.env)
    if config.on_failure:
        kept[ON_FAILURE] = config.on_failure
    if gpus.count(kept):
        kept.pop(SELECTED_GPUS, None)  # each child that is not a server gets its own
    kept.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as under torchrun
    kept["PYTHONUNBUFFERED"] = variable("PYTHONUNBUFFERED", kept) or "1"
    if not any(map(os.path.exists, _ACCELERATORS)):  # Paddle makes no group on CPUs unless told
        kept["PADDLE_DISTRI_BACKEND"] = variable("PADDLE_DISTRI_BACKEND", kept) or "gloo"
    if not variable("OMP_NUM_THREADS", kept):  # if it is set, the other libraries obey it too
        share = str(max(1, cpus.count() // local_size(config)))
        kept |= {name: variable(name, kept) or share for name in _THREAD_COUNTS}
    return kept
