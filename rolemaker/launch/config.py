"""What to launch, and where."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rolemaker._util.text import is_count
from rolemaker.errors import ConfigError
from rolemaker.rendezvous import RendezvousParameters
from rolemaker.rendezvous.parameters import join_timeout_option, parse_url
from rolemaker.rendezvous.registry import is_backend, is_torchs_plugin
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.layout import Layout, LayoutSpec
from rolemaker.roles.plan import Role, is_mere_label, role_name
from rolemaker.settings import RENDEZVOUS_TIMEOUT, continues, seconds, time_limit

MOST_PER_NODE = 4096
_MASTER_PORT = 29500  # as in torch


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    """The options of ``rolemaker launch``, under the same names.

    ``command`` is a script and its arguments; with ``module``, a module; with ``no_python``, a
    program.
    """

    command: Sequence[str] = field(kw_only=False)
    module: bool = False
    no_python: bool = False
    nproc_per_node: int | None = None
    servers: int | None = None
    workers: int | None = None
    role: str | None = None
    layout: LayoutSpec = None
    run_mode: Literal["collective", "ps", "rpc"] | None = None
    nnodes: int | str = 1
    node_rank: int | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str = "none"
    rdzv_conf: Mapping[str, Any] = field(default_factory=dict)
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    standalone: bool = False
    max_restarts: int = 0
    grace: float = 10.0
    log_dir: str | os.PathLike[str] | None = None
    show: Sequence[str | int] | None = None
    prefix: bool = True
    env: Mapping[str, str] = field(default_factory=dict)
    redirects: int | str = 0
    tee: int | str = 0
    local_ranks_filter: Sequence[int] = ()
    duplicate_stdout_filters: Sequence[str] = ()
    duplicate_stderr_filters: Sequence[str] = ()
    signals_to_handle: Sequence[str] = ()
    virtual_local_rank: bool = False
    on_failure: Literal["abort", "continue"] | None = None
    stdin: int | None = None

    def __post_init__(self) -> None:
        counts = ("nproc_per_node", "servers", "workers", "max_restarts", "master_port", "stdin")
        for name in counts:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 0):
                raise ConfigError(f"{flag_of(name)} is {value!r}. Give a whole number from 0 up.")
        has_counts = self.servers is not None or self.workers is not None
        given = {
            "--servers or --workers": has_counts,
            "--layout": self.layout is not None,
            "--role": self.role is not None,
        }
        _require(
            sum(given.values()) <= 1,
            "Give roles in only one way: --servers and --workers, or -n with --role, or -n with "
            "--layout. A third role takes a layout, such as 'server:1/node,evaluator:1,worker:*'.",
        )
        _require(
            not (has_counts and self.nproc_per_node is not None),
            "Give either --nproc-per-node, or --servers and --workers.",
        )
        _require(
            1 <= local_size(self) <= MOST_PER_NODE,
            f"Ask for 1 to {MOST_PER_NODE} processes a node.",
        )
        _require(not (self.module and self.no_python), "Give only one of -m and --no-python.")
        _require(
            self.run_mode in (None, "collective", "ps", "rpc"),
            f"--run-mode is {self.run_mode!r}. Use collective, ps or rpc.",
        )
        _require(
            self.run_mode != "ps" or any(given.values()),
            "--run-mode ps needs roles. Give --servers and --workers, or a --layout.",
        )
        for item in self.show or ():
            if not is_count(str(item)):
                role_name(item)
        _require((self.master_port or 0) <= 65535, "--master-port is too high. Give up to 65535.")
        for name in ("redirects", "tee"):
            streams_of(self, name, 0)
        for name in self.signals_to_handle:
            _require(
                name in signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP"},
                f"--signals-to-handle has {name!r}. Name signals that can be caught: SIGTERM,...",
            )
        seconds(self.grace, "--grace")
        continues_past_failure(self)
        Layout.parse(self.layout)
        local_roles(self)
        _require(
            rendezvous_of(self).max_nodes > 1 or (self.stdin or 0) < local_size(self),
            f"--stdin is {self.stdin}. Give a rank from 0 to {local_size(self) - 1}.",
        )
        self._check_command()

    def _check_command(self) -> None:
        _require(
            bool(self.command) and not isinstance(self.command, str),
            "Give a script to run, followed by its arguments.",
        )
        name = os.fspath(self.command[0])
        if self.no_python:
            _require(bool(shutil.which(name)), f"{name!r} is not a program. Give its path.")
        elif not self.module:
            _require(
                os.path.exists(name),
                f"There is no script {name!r}. Use -m for a module, or --no-python for a program.",
            )


def local_size(config: LaunchConfig) -> int:
    """How many processes this node runs."""
    if config.servers is None and config.workers is None:
        return 1 if config.nproc_per_node is None else config.nproc_per_node
    return (config.servers or 0) + (config.workers or 0)


def continues_past_failure(config: LaunchConfig) -> bool:
    """As far as the launcher is told. A script may also choose it."""
    return continues(config.on_failure, {**os.environ, **config.env})


def local_roles(config: LaunchConfig) -> list[str] | None:
    """The roles of this node's processes, unless a layout or the script decides them."""
    if config.role is not None:
        return None if is_mere_label(config.role) else [role_name(config.role)] * local_size(config)
    roles = [Role.SERVER] * (config.servers or 0) + [Role.WORKER] * (config.workers or 0)
    return roles or None


def label_of(config: LaunchConfig) -> str:
    """What torchrun would call this node's processes."""
    return "default" if config.role is None else config.role


def streams_of(config: LaunchConfig, option: str, local_rank: int) -> int:
    """The bits that ``--tee`` or ``--redirects`` gives one process: 1 stdout, 2 stderr."""
    text = str(getattr(config, option)).replace(" ", "")
    _require(
        bool(re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text)),
        f"{flag_of(option)} is {text!r}. Give 1 for stdout, 2 for stderr or 3 for both; or, by "
        "local rank, such as 0:3,1:2.",
    )
    by_rank = dict(item.rpartition(":")[::2] for item in text.split(","))
    return int(by_rank.get(str(local_rank), by_rank.get("", 0)))


def command_line(config: LaunchConfig) -> list[str]:
    """The command line of each process."""
    start = [] if config.no_python else [sys.executable, *["-m"] * config.module]
    return [*start, *map(os.fspath, config.command)]


def master_of(config: LaunchConfig) -> Endpoint:
    """The master's host, if given, and its port from either option."""
    if not config.master_addr:
        return Endpoint("", config.master_port)
    host, port = Endpoint.parse(config.master_addr, need_port=False)
    _require(
        None in (port, config.master_port) or port == config.master_port,
        f"--master-addr has the port {port}, but --master-port is {config.master_port}. Give one.",
    )
    return Endpoint(host, port or config.master_port)


def rendezvous_of(config: LaunchConfig) -> RendezvousParameters:
    """How this node meets the others."""
    least, _, most = (part.strip() for part in str(config.nnodes).partition(":"))
    most = most or least
    _require(
        is_count(least) and is_count(most), f"--nnodes is {config.nnodes!r}. Give N or MIN:MAX."
    )
    backend, options = (config.rdzv_backend or "c10d").lower(), dict[str, Any]()
    if config.standalone:
        _require(int(most) == 1, "--standalone runs one node. Drop it, or --nnodes.")
    if config.rdzv_backend and not config.standalone and is_torchs_plugin(backend):
        endpoint = config.rdzv_endpoint or ""
    elif config.standalone or (int(most) == 1 and not config.rdzv_endpoint):
        backend, endpoint = "c10d", "127.0.0.1:0"
    elif config.rdzv_endpoint and config.rdzv_backend is None:
        backend, endpoint, options = parse_url(config.rdzv_endpoint, is_backend)
    elif config.rdzv_endpoint:
        endpoint = config.rdzv_endpoint
    else:
        _require(
            bool(config.master_addr) and backend in ("c10d", "static"),
            "Several nodes need a place to meet. Give each the same --master-addr (the first "
            "node's address), or the same --rdzv-endpoint.",
        )
        host, port = master_of(config)
        endpoint = str(Endpoint(host, port or _MASTER_PORT))
    _require(
        not isinstance(config.node_rank, int) or config.node_rank < int(most),
        f"--node-rank is {config.node_rank}, but --nnodes is {config.nnodes}. Give every node the "
        "job's --nnodes, and ranks from 0.",
    )
    if backend == "static":
        _require(int(least) == int(most), "The static backend has one size. Use c10d for MIN:MAX.")
    params = RendezvousParameters(
        backend,
        endpoint,
        config.rdzv_id,
        int(least),
        int(most),
        config.local_addr,
        rank=config.node_rank,
    )
    # Even a fixed set of nodes needs heartbeats, to notice that one is lost.
    params.config |= {"membership": "dynamic", **options, **config.rdzv_conf}
    if not join_timeout_option(params):
        params.config["join_timeout"] = time_limit("join_timeout", None, RENDEZVOUS_TIMEOUT)
    if backend == "c10d" and (config.rdzv_endpoint or not config.master_addr):
        params.config.setdefault("host", "any")
    return params


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ConfigError(message)
