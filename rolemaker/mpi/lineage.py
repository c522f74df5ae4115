"""Telling a rank from its children, which inherit its launcher's variables."""

import contextlib
import os
import zlib

from rolemaker.cluster import mpirun

_MARK = "ROLEMAKER_RANK_MARK"
_IDENTITY = (*mpirun.RANK_VARIABLES, "PMIX_NAMESPACE", "PMI_FD", "PMI_PORT")


def mark_as_rank() -> None:
    """Record for children that this process has taken the rank in its environment."""
    os.environ[_MARK] = f"{os.getpid()}:{_identity()}:{_pmi_socket()}"


def is_child_of_rank() -> bool:
    """Whether the launcher's variables were meant for an ancestor, not for this process."""
    mark = os.environ.get(_MARK, "").split(":")
    if len(mark) != 3 or mark[0] == str(os.getpid()):
        return False
    # An mpirun that the ancestor started may set the same values, but opens a new socket.
    return mark[1] == _identity() and _pmi_socket() in ("", mark[2])


def _identity() -> str:
    return str(zlib.crc32(ascii([os.environ.get(name) for name in _IDENTITY]).encode()))


def _pmi_socket() -> str:
    with contextlib.suppress(KeyError, ValueError, OSError):
        target = os.readlink(f"/proc/self/fd/{int(os.environ['PMI_FD'])}")
        if target.startswith("socket:"):
            return target.removeprefix("socket:")
    return ""
