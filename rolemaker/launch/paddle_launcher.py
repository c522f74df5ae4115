"""Starting this node's trainers from the ``args`` of Paddle's launcher.

Paddle's nodes do not meet: each works out every endpoint from ``args.ips``. So the children get no
MPI world from here, and form one if they connect.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

from rolemaker._util import gpus
from rolemaker._util.polling import polls
from rolemaker._util.text import split_list
from rolemaker.cluster import mpirun
from rolemaker.cluster import own as own_source
from rolemaker.errors import ConfigError, LaunchError
from rolemaker.launch.config import LaunchConfig, local_size
from rolemaker.launch.process import ChildProcess, terminate_all
from rolemaker.net import network
from rolemaker.roles.devices import SELECTED_GPUS
from rolemaker.roles.endpoint import Endpoint
from rolemaker.settings import count, variable

_FIRST_PORT = 6070  # on each of several nodes
_GRACE = 1.0
_RELAUNCH = 102  # the status with which a trainer asks Paddle's elastic manager for a new launch


@dataclasses.dataclass
class TrainerProc:
    """One child, with the fields of Paddle's class of this name."""

    proc: "subprocess.Popen[bytes]"
    rank: int
    local_rank: int
    cmd: list[str]
    log_fn: IO[str] | None = None
    log_offset: int | None = None  # how much of the log has been shown


class PaddleLauncher:
    def __init__(self, args: Any) -> None:
        self.procs: list[TrainerProc] = []
        self.report = ""
        self._args = args
        self._children: list[ChildProcess] = []
        self._cleanup = contextlib.ExitStack()

    def _option(self, name: str) -> Any:
        return getattr(self._args, name, None)

    def launch(self) -> None:
        if self._option("enable_auto_mapping") or self._option("backend") in ("bkcl", "heter"):
            raise ConfigError(
                "Paddle's auto mapping, XPUs and heter mode need Paddle's own launcher. Use that, "
                "or set args.backend to 'gloo' or 'nccl' and args.enable_auto_mapping to False."
            )
        if not self._option("training_script"):
            raise ConfigError("Give a LaunchConfig, or Paddle's args with a training_script.")
        script = [self._args.training_script, *(self._option("training_script_args") or ())]
        devices = self._devices()
        size = len(devices) or self._option("nproc_per_node")
        size = local_size(LaunchConfig(script, nproc_per_node=size))  # which checks both
        endpoints, first = self._endpoints(size)
        devices = devices or [[]] * size
        try:
            shared = self._shared_variables(endpoints, devices)
            for local_rank, own_gpus in enumerate(devices):
                rank, listed = first + local_rank, ",".join(own_gpus)
                own = {
                    "PADDLE_TRAINER_ID": str(rank),
                    "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
                    "PADDLE_RANK_IN_NODE": str(local_rank),
                    "PADDLE_LOCAL_DEVICE_IDS": listed,
                }
                if listed:
                    own |= dict.fromkeys((SELECTED_GPUS, "FLAGS_selected_accelerators"), listed)
                command = [sys.executable, "-u", *map(os.fspath, script)]
                self._start(command, shared | own, rank, local_rank)
        except BaseException:
            self.stop()
            raise

    def _devices(self) -> list[list[str]]:
        """The GPUs of each child, or nothing on CPUs."""
        backend, visible = self._option("backend"), split_list(variable(gpus.VISIBLE) or "")
        if backend == "gloo" or (backend != "nccl" and not gpus.count()):
            return []
        wanted = split_list(self._option("gpus") or "")
        if visible and not set(visible).issuperset(wanted):
            raise ConfigError(f"args.gpus is {wanted}, but {gpus.VISIBLE} allows only {visible}.")
        ids = [str(visible.index(each)) if visible else each for each in wanted]
        ids = ids or list(map(str, range(gpus.count())))
        size = int(self._option("nproc_per_node") or len(ids))
        if not ids or len(ids) % size:
            raise ConfigError(
                f"{len(ids)} GPUs cannot be dealt evenly to {size} processes. Change args.gpus or "
                "args.nproc_per_node, or set args.backend to 'gloo' for CPUs."
            )
        return [ids[at : at + len(ids) // size] for at in range(0, len(ids), len(ids) // size)]

    def _endpoints(self, size: int) -> tuple[list[str], int]:
        """Every trainer's endpoint, and the rank of this node's first trainer."""
        hosts, stated = split_list(self._option("ips") or network.LOOPBACK), self._option("host")
        own = [
            h for h in hosts if len(hosts) == 1 or (h == stated if stated else network.is_own(h))
        ]
        if len(own) != 1:
            raise ConfigError(
                f"This node is {len(own)} of those in args.ips ({', '.join(hosts)}). Set args.host "
                "to its entry."
            )
        start = count("FLAGS_START_PORT") or (_FIRST_PORT if len(hosts) > 1 else None)
        with contextlib.ExitStack() as held:  # so that no port is picked twice
            ports = [start + at if start else network.free_port(own[0], held) for at in range(size)]
        endpoints = [str(Endpoint(host, port)) for host in hosts for port in ports]
        return endpoints, hosts.index(own[0]) * size

    def _shared_variables(self, endpoints: list[str], devices: list[list[str]]) -> dict[str, str]:
        if log_dir := self._option("log_dir"):
            os.makedirs(log_dir, exist_ok=True)
            listing = "\n".join(["PADDLE_TRAINER_ENDPOINTS: ", *endpoints])
            Path(log_dir, "endpoints.log").write_text(listing)
        nodes = len(endpoints) // len(devices)
        return {
            "PADDLE_TRAINERS_NUM": str(len(endpoints)),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_WORLD_DEVICE_IDS": ",".join(map(":".join, devices * nodes)),
            "PADDLE_DISTRI_BACKEND": "nccl" if devices[0] else "gloo",
            "PADDLE_WITH_GLOO": variable("PADDLE_WITH_GLOO") or "0",
            "PADDLE_GLOO_RENDEZVOUS": "3",
            "PADDLE_GLOO_FS_PATH": self._cleanup.enter_context(tempfile.TemporaryDirectory()),
        }

    def _start(
        self, command: list[str], variables: dict[str, str], rank: int, local_rank: int
    ) -> None:
        env = {name: value for name, value in os.environ.items() if _is_passed_on(name)}
        log = offset = None
        if log_dir := self._option("log_dir"):
            path = Path(log_dir, f"workerlog.{local_rank}")
            log = self._cleanup.enter_context(path.open("a"))
            offset = log.tell()
        child = ChildProcess(command, env, log, log, variables=variables, rank=rank)
        self._children.append(child)
        child.start()
        self.procs.append(TrainerProc(child.popen, rank, local_rank, command, log, offset))

    def watch(self, timeout: float | None) -> int | None:
        if not self.procs:
            raise LaunchError("Nothing has been launched. Call launch() first.")
        for _ in polls(timeout or 0):
            codes = [each.proc.poll() for each in self.procs]
            self._show_first_log()
            if failed := [each for each, code in zip(self.procs, codes, strict=True) if code]:
                last = failed[-1]
                cause = next((each for each in failed if each.proc.returncode == _RELAUNCH), last)
                self.report = f"trainer {cause.rank} ended with status {cause.proc.returncode}."
                return cause.proc.returncode
            if None not in codes:
                return 0
        return None

    def _show_first_log(self) -> None:
        first = self.procs[0]
        if first.log_fn:
            with open(first.log_fn.name, errors="replace") as log:
                log.seek(first.log_offset or 0)
                sys.stdout.write(log.read())
                first.log_offset = log.tell()

    def stop(self) -> None:
        children, self._children = self._children, []
        terminate_all(children, _GRACE)
        self._cleanup.close()

    def send_signal(self, number: int) -> None:
        for child in self._children:
            child.send_signal(number)

    interrupt = send_signal


def _is_passed_on(name: str) -> bool:
    """Whether children inherit a variable. Proxies are dropped, as in Paddle, and so are the
    variables that give this process's own rank."""
    is_identity = own_source.SOURCE.owns(name) or mpirun.SOURCE.owns(name)
    return not is_identity and name not in ("http_proxy", "https_proxy")
