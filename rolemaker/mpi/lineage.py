"""Telling a rank from its children, which inherit its launcher's variables."""

import contextlib
import os
import stat
import zlib

from rolemaker.cluster import mpirun

_MARK = "ROLEMAKER_RANK_MARK"
_IDENTITY = (
    *(*mpirun.RANK_VARIABLES, "PMIX_NAMESPACE", "PMI_FD", "PMI_PORT"),
    *("ROLEMAKER_RANK", "ROLEMAKER_RENDEZVOUS", "TORCHELASTIC_ERROR_FILE", "TF_CONFIG"),
    *("PADDLE_TRAINER_ID", "PADDLE_PORT", "POD_NAME", "DMLC_ROLE", "SLURM_STEP_ID"),
)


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
    names: tuple[str, ...] = _IDENTITY
    if not any(map(os.environ.get, names)):  # otherwise the rank may have set these for torch
        names += ("RANK", "MASTER_PORT")
    return str(zlib.crc32(ascii([os.environ.get(name) for name in names]).encode()))


def has_lost_pmi_socket() -> bool:
    """Whether the launcher's descriptor was closed on the way to this process."""
    return bool(os.environ.get("PMI_FD")) and not _pmi_socket()


def _pmi_socket() -> str:
    with contextlib.suppress(KeyError, ValueError, OSError):
        status = os.fstat(int(os.environ["PMI_FD"]))
        if stat.S_ISSOCK(status.st_mode):
            return str(status.st_ino)
    return ""
