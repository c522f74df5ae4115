"""What it takes for a command line of torchrun to work with ``rolemaker launch``."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rolemaker._util.text import is_count, split_list
from rolemaker.net import network
from rolemaker.rendezvous.registry import BUILT_IN
from rolemaker.roles.endpoint import Endpoint

_SHARED_OPTIONS = (  # which both launchers have
    *("nnodes", "nproc-per-node", "rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"),
    *("standalone", "max-restarts", "role", "module", "no-python", "log-dir", "node-rank"),
    *("master-addr", "master-port", "local-addr"),
)
# Options that have no effect here, each with torchrun's default, for which no notice is printed.
_NOT_DONE = {"event_log_handler": "null", "logs_specs": "default", "numa_binding": None}


def _ranks(text: str) -> list[int]:
    if not all(map(is_count, split_list(text))):
        raise argparse.ArgumentTypeError("write local ranks, such as 0,1")
    return list(map(int, split_list(text)))


def _filters(text: str) -> list[str]:
    """A doubled comma stands for a comma."""
    return [item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")]


# For each option: its value's parser (None for a flag), its metavar, and its help.
OPTIONS: dict[str, tuple[Callable[[str], Any] | None, str | None, str]] = {
    "redirects": (
        str,
        "STREAMS",
        "send output to log files instead of the console: 1 for stdout, 2 for stderr, 3 for both, "
        "or a value for each local rank, as in 0:3,1:2",
    ),
    "tee": (str, "STREAMS", "like --redirects, but also print the output"),
    "local-ranks-filter": (_ranks, "0,1", "print only the output of these local ranks"),
    "duplicate-stdout-filters": (
        _filters,
        "TEXT,...",
        "with --tee: copy the lines of stdout that contain any TEXT to filtered_stdout.log",
    ),
    "duplicate-stderr-filters": (
        _filters,
        "TEXT,...",
        "with --tee: copy the lines of stderr that contain any TEXT to filtered_stderr.log",
    ),
    "signals-to-handle": (
        split_list,
        "SIGTERM,...",
        "on any of these signals, pass it to the processes and stop the job",
    ),
    "shutdown-timeout": (float, "SECONDS", "another name for --grace"),
    "virtual-local-rank": (None, None, "show each process only its own GPU, with LOCAL_RANK=0"),
    "run-path": (None, None, "run SCRIPT with Python, whatever -m and --no-python say"),
    "monitor-interval": (float, "SECONDS", "ignored: a process that ends is noticed at once"),
    "start-method": (str, "METHOD", "ignored: each process is started as a new program"),
    "event-log-handler": (str, "NAME", "ignored, with a notice"),
    "logs-specs": (str, "NAME", "ignored, with a notice"),
    "numa-binding": (str, "MODE", "ignored, with a notice"),
}
SHORT = {"redirects": ["-r"], "tee": ["-t"]}


def spelt_out(arguments: Sequence[str], parser: argparse.ArgumentParser) -> list[str]:
    """Expand abbreviated options, such as ``--nproc``, which torchrun accepts.

    Argparse could do that too, but it would also look for them among the script's own arguments.
    """
    known, result = parser._option_string_actions, list(arguments)  # noqa: SLF001
    at = 0
    while at < len(result) and result[at].startswith("-") and result[at] != "--":
        flag, equals, value = result[at].partition("=")
        start = flag.replace("_", "-")
        meant = [name for name in (*_SHARED_OPTIONS, *OPTIONS) if f"--{name}".startswith(start)]
        if flag not in known and len(meant) == 1:
            flag = f"--{meant[0]}"
            result[at] = flag + equals + value
        at += 2 if flag in known and known[flag].nargs != 0 and not equals else 1
    return result


def translated(given: dict[str, Any]) -> dict[str, Any]:
    """The options, adjusted to mean what the same command line means to torchrun."""
    options = dict(given)
    for name, idle in _NOT_DONE.items():
        if options.get(name, idle) != idle:
            print(f"rolemaker: --{name.replace('_', '-')} has no effect here.", file=sys.stderr)
    if "shutdown_timeout" in options:
        options.setdefault("grace", options["shutdown_timeout"])
    if options.get("run_path"):
        options |= {"module": False, "no_python": False}
    if options.get("log_dir") == os.devnull:  # torchrun then keeps no files, and shows everything
        options |= {"log_dir": None, "redirects": "0", "tee": "0"}
    return options | _meeting(options)


def _meeting(options: dict[str, Any]) -> dict[str, Any]:
    """The changes to the rendezvous options that give them torchrun's defaults and meaning."""
    backend = (options.get("rdzv_backend") or "static").lower()
    endpoint, master = options.get("rdzv_endpoint"), options.get("master_addr")
    least, _, most = (part.strip() for part in str(options.get("nnodes", 1)).partition(":"))
    most = "1" if options.get("standalone") and least == "1" else most or least
    if not is_count(most):
        return {}  # LaunchConfig will report the bad --nnodes
    changes: dict[str, Any] = {}
    is_dynamic = backend != "static" or options.get("standalone")
    if is_dynamic and options.get("node_rank") is not None:
        # torchrun ignores --node-rank here, so a command line may give every node the same.
        changes["rdzv_conf"] = {"any_rank": True} | options.get("rdzv_conf", {})
        if options["node_rank"] >= int(most):
            changes["node_rank"] = None
    if options.get("rdzv_backend") == "static" or options.get("standalone"):
        changes["nnodes"] = most
    if int(most) == 1 and master and (is_dynamic or endpoint):
        if not network.is_own(Endpoint.parse(master, need_port=False).host):
            changes["master_addr"] = None
    elif int(most) > 1 and not endpoint and not (master and backend in ("static", "c10d")):
        if backend == "static" and options.keys() & {"node_rank", "master_port"}:
            changes["master_addr"] = network.LOOPBACK
        elif backend in BUILT_IN.keys() - {"static", "file"}:
            changes["rdzv_endpoint"] = "localhost"
    return changes
