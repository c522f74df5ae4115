"""Open MPI joins only worlds that its own mpirun makes, so a launch is handed to that."""

import os
import shlex

from rolemaker.errors import ConfigError
from rolemaker.launch.config import (
    LaunchConfig,
    command_line,
    continues_past_failure,
    label_of,
    local_roles,
    local_size,
    master_of,
    rendezvous_of,
)
from rolemaker.launch.placement import runs_of
from rolemaker.mpi import launcher, ulfm
from rolemaker.net import network
from rolemaker.rendezvous.registry import BUILT_IN
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.layout import Layout, Place
from rolemaker.roles.plan import Plan
from rolemaker.settings import ON_FAILURE

# Gives each process torchrun's ranks. The command comes as arguments, so the shell never reads it.
_AS_TORCHRUNS = (
    *("sh", "-c"),
    'r=$OMPI_COMM_WORLD_RANK; export RANK=$r LOCAL_RANK=$r ROLE_RANK=$r; exec "$@"',
    "sh",
)


def command(config: LaunchConfig) -> list[str] | None:
    """The mpirun command for this launch, or None if the library is not Open MPI."""
    try:
        mpirun = launcher.find_mpirun()
        if not launcher.is_open_mpi(mpirun):
            return None
    except ConfigError:
        return None
    nodes, master = rendezvous_of(config).max_nodes, master_of(config).host
    refused = {
        "several nodes": nodes > 1,
        "--max-restarts": config.max_restarts,
        "--log-dir": config.log_dir,
        "--show": config.show is not None,
        "--run-mode rpc": config.run_mode == "rpc",
        "a rendezvous plugin": rendezvous_of(config).backend not in BUILT_IN,
        "--master-addr on another host": master and not network.is_own(master),
        "--tee or --redirects": {str(config.tee), str(config.redirects)} != {"0"},
        "--local-ranks-filter": config.local_ranks_filter,
        "--virtual-local-rank": config.virtual_local_rank,
    }
    tolerance = ulfm.OPTIONS if continues_past_failure(config) else ()
    if tolerance and not launcher.has_ulfm(mpirun):
        raise ConfigError(
            "Before version 5, Open MPI cannot continue after a failure. Use a newer one, or MPICH "
            "('pip install mpich')."
        )
    if tolerance and nodes > 1:
        raise ConfigError(
            "Open MPI can continue after a failure only on one node. Use MPICH "
            "('pip install mpich')."
        )
    if reasons := [name for name, is_given in refused.items() if is_given]:
        roles = variables(config, nodes).get("ROLEMAKER_ROLES")
        hosts = ",".join(f"HOST{node}:{local_size(config)}" for node in range(nodes))
        line = [mpirun, "-n", str(local_size(config) * nodes), *["--host", hosts] * (nodes > 1)]
        line += [*tolerance, "-x", f"{ON_FAILURE}=continue"] * bool(tolerance)
        line += [*["-x", f"ROLEMAKER_ROLES={roles}"] * bool(roles), *command_line(config)]
        raise ConfigError(
            f"With Open MPI, the launcher cannot honour {' or '.join(reasons)}. Use MPICH "
            f"('pip install mpich'), or run:\n  {shlex.join(line)}"
        )
    start = [mpirun, "-n", str(local_size(config)), "--bind-to", "none", *tolerance]
    start += [] if config.stdin is None else ["--stdin", str(config.stdin)]
    return [*start, *(_AS_TORCHRUNS if _is_one_role(config) else ()), *command_line(config)]


def _is_one_role(config: LaunchConfig) -> bool:
    """As in every launch that torchrun could make."""
    return config.layout is None and not (config.servers and config.workers)


def torchruns_variables(config: LaunchConfig) -> dict[str, str]:
    """Those that all ranks share."""
    if not _is_one_role(config):
        return {}
    host, port = master_of(config)
    host = Endpoint.parse(config.local_addr or host or network.LOOPBACK, need_port=False).host
    sizes = ("ROLEMAKER_SIZE", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE")
    values = {
        **dict.fromkeys(sizes, local_size(config)),
        **dict.fromkeys(
            ("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0
        ),
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": (local_roles(config) or [label_of(config)])[0],
        "MASTER_ADDR": host,
        "MASTER_PORT": port or network.free_port(host),
        "TORCHELASTIC_RUN_ID": config.rdzv_id,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in values.items()}


def variables(config: LaunchConfig, nodes: int = 1) -> dict[str, str]:
    roles = local_roles(config)
    plan = Plan(roles * nodes) if roles else None
    if config.layout is not None:
        places = [Place(node) for node in range(nodes) for _ in range(local_size(config))]
        plan = Layout.parse(config.layout).plan(places)
    permissions = {
        name: os.environ.get(name, value) for name, value in launcher.PERMISSIONS.items()
    }
    roles_variable = {"ROLEMAKER_ROLES": runs_of(plan)} if plan else {}
    no_finalize = {"MPI4PY_RC_FINALIZE": "0"} if continues_past_failure(config) else {}
    return permissions | roles_variable | no_finalize
