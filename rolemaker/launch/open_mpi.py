"""Open MPI joins only worlds that its own mpirun makes, so a launch is handed to that."""

import os
import shlex

from rolemaker.errors import ConfigError
from rolemaker.launch.config import (
    LaunchConfig,
    command_line,
    local_roles,
    local_size,
    rendezvous_of,
)
from rolemaker.launch.placement import runs_of
from rolemaker.mpi import launcher
from rolemaker.roles.layout import Layout, Place
from rolemaker.roles.plan import Plan


def command(config: LaunchConfig) -> list[str] | None:
    """The mpirun command for this launch, or None if the library is not Open MPI."""
    try:
        mpirun = launcher.find_mpirun()
        if not launcher.is_open_mpi(mpirun):
            return None
    except ConfigError:
        return None
    nodes = rendezvous_of(config).max_nodes
    refused = {
        "several nodes": nodes > 1,
        "--max-restarts": config.max_restarts,
        "--log-dir": config.log_dir,
        "--show": config.show is not None,
        "--run-mode rpc": config.run_mode == "rpc",
        "a rendezvous": config.rdzv_endpoint or config.rdzv_backend or config.rdzv_conf,
        "a master or local address": config.master_addr or config.master_port or config.local_addr,
    }
    if reasons := [name for name, is_given in refused.items() if is_given]:
        roles = variables(config, nodes).get("ROLEMAKER_ROLES")
        hosts = ",".join(f"HOST{node}:{local_size(config)}" for node in range(nodes))
        line = [mpirun, "-n", str(local_size(config) * nodes), *["--host", hosts] * (nodes > 1)]
        line += [*["-x", f"ROLEMAKER_ROLES={roles}"] * bool(roles), *command_line(config)]
        raise ConfigError(
            f"With Open MPI, the launcher cannot honour {' or '.join(reasons)}. Use MPICH "
            f"('pip install mpich'), or run:\n  {shlex.join(line)}"
        )
    return [mpirun, "-n", str(local_size(config)), "--bind-to", "none", *command_line(config)]


def variables(config: LaunchConfig, nodes: int = 1) -> dict[str, str]:
    roles = local_roles(config)
    plan = Plan(roles * nodes) if roles else None
    if config.layout is not None:
        places = [Place(node) for node in range(nodes) for _ in range(local_size(config))]
        plan = Layout.parse(config.layout).plan(places)
    permissions = {
        name: os.environ.get(name, value) for name, value in launcher.PERMISSIONS.items()
    }
    return permissions | ({"ROLEMAKER_ROLES": runs_of(plan)} if plan else {})
