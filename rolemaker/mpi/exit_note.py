"""A rank's word to its launcher that it fails only because a peer has left.

The note is a file on the rank's own node, so it is there by the time the launcher sees the exit.
"""

import contextlib
from pathlib import Path

from rolemaker.settings import variable

VARIABLE = "ROLEMAKER_EXIT_NOTE"  # the file's path


def write(text: str) -> None:
    if path := variable(VARIABLE):
        with contextlib.suppress(OSError):  # the launcher may have gone
            Path(path).write_bytes(text.encode(errors="replace"))


def read(path: Path) -> str:
    """The note, or nothing if the rank left none."""
    return path.read_bytes().decode(errors="replace") if path.exists() else ""
