"""A rank's word to its launcher on its role, and on what its failure would mean.

The notes are files on the rank's own node, so they are there by the time the launcher sees an exit.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from rolemaker.settings import variable

VARIABLE = "ROLEMAKER_EXIT_NOTE"  # the first file's path
# Added to that path, for the other notes.
_ROLES, _CAUSE, _LEFT, _ROLE = ".roles", ".cause", ".left", ".role"


def write(text: str) -> None:
    """Say that this rank fails only because a peer has left."""
    _replace("", text)


def read(path: Path) -> str:
    """That note, or nothing if the rank left none."""
    return path.read_bytes().decode(errors="replace") if path.exists() else ""


def write_roles(roles: Sequence[str]) -> None:
    """Say that the job, which has these roles, can go on without this rank. Empty: it cannot."""
    _replace(_ROLES, json.dumps(roles))


def read_roles(path: Path) -> list[str]:
    roles: list[str] = json.loads(read(Path(f"{path}{_ROLES}")) or "[]")
    return roles


def write_role(role: str, index: int) -> None:
    """Say which role this rank has taken, since only the script may know."""
    _replace(_ROLE, f"{role} {index}")


def read_role(path: Path) -> str:
    """``worker 2``, or nothing until the rank has connected."""
    return read(Path(f"{path}{_ROLE}"))


def write_cause(text: str) -> None:
    """Say what this rank is lost to, such as "failed with KeyError: 3"."""
    _replace(_CAUSE, text)


def read_cause(path: Path) -> str:
    return read(Path(f"{path}{_CAUSE}"))


def write_left() -> None:
    """Say that this rank has told the others that it leaves, so that status 0 means success."""
    _replace(_LEFT, "")


def has_left(path: Path) -> bool:
    return Path(f"{path}{_LEFT}").exists()


def _replace(suffix: str, text: str) -> None:
    if path := variable(VARIABLE):
        with contextlib.suppress(OSError):  # the launcher may have gone
            draft = Path(f"{path}.{os.getpid()}")  # under mpirun, all ranks share the notes
            draft.write_bytes(text.encode(errors="replace"))
            draft.replace(path + suffix)
