"""What there is to know about one kind of launcher."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from rolemaker.cluster.info import LaunchInfo
from rolemaker.settings import count, variable

Reader = Callable[[Mapping[str, str]], LaunchInfo | None]


class Source(NamedTuple):
    """A launcher's variables and traits. Other modules go by these, never by its name."""

    name: str
    read: Reader

    ranks: tuple[str, ...] = ()
    """Variables that give a process's rank, so that a value above 0 means "one of several"."""
    sizes: tuple[str, ...] = ()
    """Variables that count processes, so that a value above 1 means "one of several"."""
    others: tuple[str, ...] = ()
    """The other variables that must not reach a job which this process starts. Globs work."""
    kept: tuple[str, ...] = ()
    """Variables that match ``others`` but are passed on, since they are the user's settings."""
    identifiers: tuple[str, ...] = ()
    """With ``ranks``, the variables that tell a new launch from an inherited environment."""
    node_counts: tuple[str, ...] = ()
    """Variables with which a platform asks for this launcher to be run on so many nodes."""
    from_command: tuple[str, ...] = ()
    """Variables that only the launcher's command sets, as opposed to a platform or a user."""

    brings_mpi_world: bool = False
    """The launcher gives MPI its world, so rolemaker need not form one."""
    is_set_per_host: bool = False
    """A platform sets the variables once for a pod, inside which a launcher may start several."""
    is_set_by_scripts: bool = False
    """A rank may set the variables itself, for the sake of another library."""
    meets_at_torchs_port: bool = False
    """The rendezvous is at ``MASTER_PORT``, where torch may have started a store of its own."""
    advice: str = ""
    """How else to get an MPI world; added to the error when none can be joined or formed."""

    def owns(self, name: str) -> bool:
        """Whether a variable is among those that describe one process of this launcher."""
        if any(fnmatchcase(name, pattern) for pattern in self.kept):
            return False
        return name in self.ranks + self.sizes or any(fnmatchcase(name, p) for p in self.others)

    def was_run(self, env: Mapping[str, str]) -> bool:
        """Whether the launcher's command was run. A platform may set its variables without that."""
        return any(variable(name, env) for name in self.from_command)

    def sign_of_several(self, env: Mapping[str, str]) -> str | None:
        """``NAME=value`` for a rank or a size that no job of one could have."""
        limits = dict.fromkeys(self.sizes, 1) | dict.fromkeys(self.ranks, 0)
        for name, most in limits.items():
            if (value := count(name, env) or 0) > most:
                return f"{name}={value}"
        return None
