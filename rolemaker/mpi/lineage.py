"""Telling a rank from its children, which inherit its launcher's variables."""

import contextlib
import os
import stat
import zlib

from rolemaker.cluster.detection import BUILT_IN

_MARK = "ROLEMAKER_RANK_MARK"
_has_rank_above = False  # remembered when this process replaces an ancestor's mark


def mark_as_rank() -> None:
    """Record for children that this process has taken the rank in its environment."""
    global _has_rank_above
    _has_rank_above = descends_from_rank()
    os.environ[_MARK] = f"{os.getpid()}:{_identity()}:{_pmi_socket()}"


def descends_from_rank() -> bool:
    """Whether an ancestor took a rank, even if a launcher has since started this process anew."""
    pid = os.environ.get(_MARK, "").partition(":")[0]
    return _has_rank_above or pid not in ("", str(os.getpid()))


def is_child_of_rank() -> bool:
    """Whether the launcher's variables were meant for an ancestor, not for this process."""
    mark = os.environ.get(_MARK, "").split(":")
    if len(mark) != 3 or mark[0] == str(os.getpid()):
        return False
    # An mpirun that the ancestor started may set the same values, but opens a new socket.
    return mark[1] == _identity() and _pmi_socket() in ("", mark[2])


def _identity() -> str:
    """A digest of the variables that a new launch would change."""
    values = _identifiers(set_by_scripts=False)
    if not any(values):  # otherwise the rank may have set these for torch
        values += _identifiers(set_by_scripts=True)
    return str(zlib.crc32(ascii(values).encode()))


def _identifiers(set_by_scripts: bool) -> list[str | None]:
    sources = (each for each in BUILT_IN.values() if each.is_set_by_scripts == set_by_scripts)
    return [os.environ.get(name) for each in sources for name in each.ranks + each.identifiers]


def has_lost_pmi_socket() -> bool:
    """Whether the launcher's descriptor was closed on the way to this process."""
    return bool(os.environ.get("PMI_FD")) and not _pmi_socket()


def _pmi_socket() -> str:
    """The inode of the socket in ``PMI_FD``, or "" if there is none."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        status = os.fstat(int(os.environ["PMI_FD"]))
        if stat.S_ISSOCK(status.st_mode):
            return str(status.st_ino)
    return ""
