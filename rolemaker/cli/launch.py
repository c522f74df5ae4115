"""``rolemaker launch``."""

import argparse
import dataclasses
import shlex
import socket
from typing import Any

from rolemaker import launch
from rolemaker._util.text import split_list
from rolemaker._util.wording import table, without_secrets
from rolemaker.cli import torchrun
from rolemaker.cli.launch_options import defaults, pairs, process_count
from rolemaker.errors import ConfigError
from rolemaker.launch import open_mpi, placement
from rolemaker.launch.config import command_line, local_roles, local_size, rendezvous_of

spelt_out = torchrun.spelt_out


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(group: Any, name: str, help: str, *short: str, **keywords: Any) -> None:
        group.add_argument(*short, f"--{name}", help=help, default=argparse.SUPPRESS, **keywords)
        if "-" in name:  # torchrun takes both spellings
            spelling = "--" + name.replace("-", "_")
            group.add_argument(
                spelling, help=argparse.SUPPRESS, default=argparse.SUPPRESS, **keywords
            )

    flag: dict[str, Any] = {"action": "store_true"}
    count: dict[str, Any] = {"type": int, "metavar": "N"}
    parser.usage = "%(prog)s [options] SCRIPT [ARGUMENT ...]"
    group = parser.add_argument_group("processes on this node")
    option(group, "servers", "the number of servers", **count)
    option(group, "workers", "the number of workers", **count)
    per_node = "the number of processes; 'auto' for one per core, 'gpu' for one per GPU"
    option(group, "nproc-per-node", per_node, "-n", type=process_count, metavar="N")
    option(group, "layout", "with -n: the whole job's roles; by default the script decides")
    option(group, "role", "with -n: one role for all processes on this node")
    option(group, "run-mode", "which of Paddle's variables to set", metavar="collective|ps|rpc")
    option(group, "module", "run SCRIPT as python -m does", "-m", **flag)
    option(group, "no-python", "run SCRIPT as a program", **flag)
    group = parser.add_argument_group("several nodes")
    option(
        group,
        "nnodes",
        "the number of nodes, or a range for an elastic job (default: 1)",
        metavar="MIN[:MAX]",
    )
    option(group, "node-rank", "this node's place; by default in order of arrival", **count)
    option(group, "master-addr", "the first node's address", metavar="HOST")
    option(
        group,
        "master-port",
        "a free port on the first node (default: 29500)",
        type=int,
        metavar="PORT",
    )
    option(group, "rdzv-backend", "c10d, static, file, etcd or a plugin", metavar="NAME")
    option(group, "rdzv-endpoint", "where the nodes meet", metavar="ENDPOINT")
    option(group, "rdzv-id", "the job's id, the same on every node", metavar="ID")
    option(group, "rdzv-conf", "the backend's options", type=pairs, metavar="KEY=VALUE,...")
    option(group, "local-addr", "this node's address, as the others reach it", metavar="HOST")
    option(group, "standalone", "one node, ignoring the rendezvous options", **flag)
    group = parser.add_argument_group("failures and output")
    choices = "abort the job (the default), or continue without the process"
    option(group, "on-failure", choices, metavar="abort|continue")
    option(group, "max-restarts", "how many times to restart a failed job (default: 0)", **count)
    grace = "the time between SIGTERM and SIGKILL (default: 10)"
    option(group, "grace", grace, type=float, metavar="SECONDS")
    option(group, "log-dir", "also write workerlog.<rank> files here", metavar="FOLDER")
    option(group, "show", "print only these roles and ranks", type=split_list, metavar="worker,0")
    stdin = "give this rank the terminal's input, as breakpoint() needs"
    option(group, "stdin", stdin, type=int, metavar="RANK")
    option(
        group,
        "no-prefix",
        "do not put the role before each line",
        action="store_false",
        dest="prefix",
    )
    option(group, "dry-run", "print the plan, and start nothing", **flag)
    group = parser.add_argument_group("further options of torchrun")
    for name, (reader, value, text) in torchrun.OPTIONS.items():
        keywords = {"type": reader, "metavar": value} if reader else flag
        option(group, name, text, *torchrun.SHORT.get(name, ()), **keywords)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    if options.command[:1] == ["--"]:
        del options.command[0]
    names = {field.name for field in dataclasses.fields(launch.LaunchConfig)}
    given = torchrun.translated(defaults(vars(options)) | vars(options))
    config = launch.LaunchConfig(**{name: given[name] for name in names & given.keys()})
    if "dry_run" not in options:
        return launch.run(config)
    print(_plan(config))
    return 0


def _plan(config: launch.LaunchConfig) -> str:
    params = rendezvous_of(config)
    nodes, node = max(params.min_nodes, (config.node_rank or 0) + 1), config.node_rank or 0
    ports, terms = [0] * local_size(config), placement.terms_of(config)
    info = placement.NodeInfo(
        socket.gethostname(), "host", ports, [0, 0], local_roles(config), terms
    )
    roles_from = "roles by the script"
    try:
        placed = placement.Placement(config, [info] * nodes, node)
    except ConfigError:
        if params.max_nodes == 1:
            raise
        roles_from = "but the layout needs nodes of other sizes"
        placed = placement.Placement(
            dataclasses.replace(config, layout=None, run_mode=None, show=None),
            [info] * nodes,
            node,
        )
    facts = [
        ("command", shlex.join(open_mpi.command(config) or command_line(config))),
        ("run mode", placed.run_mode),
        (
            "processes",
            placed.plan.summary() if placed.plan else f"{placed.size}, {roles_from}",
        ),
    ]
    if params.max_nodes > 1:
        facts.append(("nodes", f"{config.nnodes}; shown as node {node} of {nodes} that are alike"))
        facts.append(("rendezvous", f"{params.backend} at {without_secrets(params.endpoint)}"))
    rows = [(str(rank), placed.roster.roles([rank])) for rank in placed.local_ranks]
    return table(facts, indent="") + "\n\n" + table([("rank", "on this node"), *rows], indent="")
