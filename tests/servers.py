"""Real servers for tests, on loopback or inside a network namespace."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys

from support import environment, eventually, free_port, need

from rolemaker.testing.processes import ProcessSet


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def etcd(folder, *options, scheme="http", host=None, port=None):
    """``host`` is (the start of a command that runs there, its address)."""
    need(shutil.which("etcd"), "etcd (Debian's etcd-server)")
    prefix, address = host or ([], "127.0.0.1")
    port, peers = port or free_port(), f"http://127.0.0.1:{free_port()}"
    clients = f"{scheme}://{address}:{port}"
    command = [
        *("etcd", "--data-dir", folder / "data", "--initial-cluster", f"default={peers}"),
        *("--listen-client-urls", clients, "--advertise-client-urls", clients),
        *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, *options),
    ]
    with ProcessSet() as crew:
        server = crew.start([*prefix, *map(str, command)], environment())
        eventually(
            lambda: (
                "requests on" in server.outcome(0).stderr
                or "serving client" in server.outcome(0).stderr
            )
        )
        yield f"{address}:{port}"


@contextlib.contextmanager
def s3():
    """moto's imitation of S3."""
    need(importlib.util.find_spec("moto") and importlib.util.find_spec("s3fs"), "moto and s3fs")
    port = free_port()
    with ProcessSet() as crew:
        options = ["-H", "127.0.0.1", "-p", str(port)]
        crew.start([sys.executable, "-m", "moto.server", *options], environment())
        eventually(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def ftp(folder):
    need(importlib.util.find_spec("pyftpdlib"), "pyftpdlib")
    port = free_port()
    options = [
        "-i",
        "127.0.0.1",
        "-p",
        str(port),
        "-w",
        "-d",
        str(folder),
        "-u",
        "me",
        "-P",
        "pass",
    ]
    with ProcessSet() as crew:
        crew.start([sys.executable, "-m", "pyftpdlib", *options], environment())
        eventually(lambda: is_listening(port))
        yield f"ftp://me:pass@127.0.0.1:{port}"


@contextlib.contextmanager
def slurm(folder, on_host):
    """A cluster of one node. Gives the variables for its commands, which must run on that host."""
    need(shutil.which("slurmctld") and shutil.which("srun"), "Slurm")
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "host0(127.0.0.1)",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "ReturnToService": 2,
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "NodeName": "host0 NodeAddr=127.0.0.1 CPUs=8",
        "PartitionName": "all Nodes=host0 Default=YES",
    }
    path = folder / "slurm.conf"
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but must load
    env = environment({"SLURM_CONF": path})

    def is_idle():
        state = subprocess.run(
            [*on_host, "sinfo", "-ho%t"], env=env, capture_output=True, timeout=60
        )
        return state.stdout.strip() == b"idle"

    with ProcessSet() as crew:
        for daemon in ("slurmctld", "slurmd"):
            crew.start([*on_host, daemon, "-D"], env)
        eventually(is_idle)
        yield {"SLURM_CONF": os.fspath(path)}
