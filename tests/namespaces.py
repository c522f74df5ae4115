"""Hosts made of network namespaces on a private bridge, each with its own host name.

Run as a program, this file stands in for mpirun and for ssh between those hosts.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

SUBNET = "10.77.0."


def are_possible():
    if not (shutil.which("ip") and shutil.which("unshare") and os.geteuid() == 0):
        return False
    return subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, timeout=30, capture_output=True).stdout


class Hosts:
    def __init__(self, prefix):
        self.prefix = prefix

    def address(self, index):
        return f"{SUBNET}{index + 1}"

    def on(self, index, name=None):
        """The start of a command that runs on one host."""
        named = [
            "unshare",
            "--uts",
            "sh",
            "-c",
            'hostname "$0" && exec "$@"',
            name or f"host{index}",
        ]
        return ["ip", "netns", "exec", f"{self.prefix}-{index}", *named]

    def cut_off(self, index):
        ip("-n", f"{self.prefix}-net", "link", "set", f"port{index}", "nomaster")

    def reconnect(self, index):
        ip("-n", f"{self.prefix}-net", "link", "set", f"port{index}", "master", "bridge0")

    def bytes_sent(self, index):
        counter = "/sys/class/net/eth0/statistics/tx_bytes"
        return int(ip("netns", "exec", f"{self.prefix}-{index}", "cat", counter))

    @property
    def tcp_only(self):
        """The hosts share a kernel, so MPI must be kept from finding a short cut."""
        return {"UCX_TLS": "tcp,self", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm,tcp"}

    def mpirun_env(self, folder, mpirun):
        """Variables under which jobs spread over the first two hosts."""
        for name in ("mpirun", "ssh"):
            path = Path(folder, name)
            path.write_text(
                f"#!{sys.executable} -S\nimport sys\n"
                f"sys.path.append({str(Path(__file__).parent)!r})\n"
                f"import namespaces\nnamespaces.{name}({self.prefix!r}, {mpirun!r})\n"
            )
            path.chmod(0o755)
        return self.tcp_only | {"ROLEMAKER_MPIRUN": str(Path(folder, "mpirun"))}


@contextlib.contextmanager
def make_hosts(count):
    hosts = Hosts(f"rolemaker{os.urandom(3).hex()}")
    with contextlib.ExitStack() as cleanup:
        net = f"{hosts.prefix}-net"
        for name in (net, *(f"{hosts.prefix}-{index}" for index in range(count))):
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", net, "link", "add", "bridge0", "up", "type", "bridge")
        for index in range(count):
            host = f"{hosts.prefix}-{index}"
            peer = ["peer", "name", "eth0", "netns", host]
            ip("-n", net, "link", "add", f"port{index}", "up", "type", "veth", *peer)
            hosts.reconnect(index)
            ip("-n", host, "address", "add", f"{hosts.address(index)}/24", "dev", "eth0")
            ip("-n", host, "link", "set", "eth0", "up")
            ip("-n", host, "link", "set", "lo", "up")
        yield hosts


def mpirun(prefix, real):
    hosts, n = Hosts(prefix), int(sys.argv[2])
    slots = f"{hosts.address(0)}:{n - n // 2},{hosts.address(1)}:{max(1, n // 2)}"
    agent = str(Path(sys.argv[0]).with_name("ssh"))
    if b"HYDRA" in subprocess.run([real, "--version"], capture_output=True).stdout:
        options = ["-launcher", "ssh", "-launcher-exec", agent, "-hosts", slots, "-iface", "eth0"]
    else:
        options = ["--mca", "plm_rsh_agent", agent, "--host", slots, "--bind-to", "none"]
        options += ["--mca", "mpi_yield_when_idle", "1"]
    command = [*hosts.on(0), real, *options, *sys.argv[1:]]
    os.execvp(command[0], command)


def ssh(prefix, real):
    at = next(at for at, word in enumerate(sys.argv) if word.startswith(SUBNET))
    index = int(sys.argv[at].removeprefix(SUBNET)) - 1
    command = [*Hosts(prefix).on(index), "sh", "-c", " ".join(sys.argv[at + 1 :])]
    os.execvp(command[0], command)
