"""Sharing a checkpoint folder with other savers and readers, any of whom may be killed.

Each save has a random token, which is in the names of its files. It creates a draft of the manifest
before any part, and commits by renaming that draft. Cleaning up removes a save's draft first, and
then its parts only if the manifest does not list them. So a save that lost a part cannot commit.

That order keeps the checkpoint whole, with or without locks. Locks only protect work in progress
from being cleaned up: a saver locks its draft, and a reader the first part. Nobody waits for a
lock.
"""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from rolemaker.errors import ConfigError
from rolemaker.ps.manifest import MANIFEST, PART_NAME, Manifest, check_replaceable, first_part

AllGather = Callable[[Any], Sequence[Any]]
Loaded = TypeVar("Loaded")

_DRAFT_NAME = re.compile(r"manifest-([0-9a-f]{12})\.draft")
_MOST_ATTEMPTS = 20  # to read a checkpoint that keeps being replaced


def as_folder(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


class Draft(NamedTuple):
    """A save in progress."""

    folder: Path
    token: str
    file: IO[bytes]

    def commit(self, manifest: Manifest) -> None:
        """Make the written parts the folder's checkpoint, in one rename."""
        absent = manifest.file_names.difference(os.listdir(self.folder))
        path = _draft_path(self.folder, self.token)
        if not path.exists():
            raise OSError("another save cleared this one away, since locks do not work there")
        if absent:
            raise OSError(f"{min(absent)} is not there; the servers and this client must share it")
        self.file.write(manifest.encode())
        self.file.flush()
        os.fsync(self.file.fileno())
        _sync_names(self.folder)  # the parts must be on disk before the manifest that lists them
        check_replaceable(self.folder)
        path.replace(self.folder / MANIFEST)
        _sync_names(self.folder)  # and the rename before the older parts go


@contextlib.contextmanager
def saving(folder: Path) -> Iterator[Draft]:
    """Begin a save. At the end, its files are removed unless it was committed."""
    folder.mkdir(parents=True, exist_ok=True)
    check_replaceable(folder)
    _clean_up(folder)  # what killed savers left may be what fills the disk
    try:
        with _new_draft(folder) as draft:
            yield draft
    except BaseException as error:
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        _clean_up(folder, even_without_locks=is_full)
        raise
    _clean_up(folder, even_without_locks=True)


@contextlib.contextmanager
def _new_draft(folder: Path) -> Iterator[Draft]:
    while True:
        token = os.urandom(6).hex()
        path = _draft_path(folder, token)
        with path.open("xb") as file:
            if _try_lock(file, fcntl.LOCK_EX) is False or not path.exists():
                continue  # another saver took it for a leftover before it was locked
            try:
                yield Draft(folder, token, file)
                return
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()  # fails if it was committed
                    for part in folder.glob(f"part-{token}-*"):
                        part.unlink()


def _clean_up(folder: Path, even_without_locks: bool = False) -> None:
    """Remove the files of each save that is not the checkpoint, and that nobody is using.

    Without locks, use cannot be detected. Files are then removed only if ``even_without_locks``,
    since savers that always cleaned up would keep removing each other's work.
    """
    by_token: dict[str, list[str]] = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if match := PART_NAME.fullmatch(name) or _DRAFT_NAME.fullmatch(name):
                by_token.setdefault(match[1], []).append(name)
    for token, names in by_token.items():
        with contextlib.suppress(OSError):  # in use
            had_draft = _remove_if_unused(_draft_path(folder, token), even_without_locks)
            if not _is_in_manifest(folder, token, if_unreadable=not had_draft):
                _remove_if_unused(folder / first_part(token), even_without_locks)
                for name in names:
                    (folder / name).unlink(missing_ok=True)


def _is_in_manifest(folder: Path, token: str, if_unreadable: bool) -> bool:
    if MANIFEST not in os.listdir(folder):  # NFS may remember a failed look-up by name
        return False
    try:
        return any(token in name for name in Manifest.read(folder).file_names)
    except ConfigError:
        return if_unreadable


def _remove_if_unused(path: Path, even_without_locks: bool) -> bool:
    """Remove a file, and return whether it existed. Raises OSError if it is in use, or may be."""
    mode = "r+b" if os.access(path, os.W_OK) else "rb"  # NFS locks only files open for writing
    with contextlib.suppress(FileNotFoundError), path.open(mode) as file:
        is_locked = _try_lock(file, fcntl.LOCK_EX)
        if not (even_without_locks if is_locked is None else is_locked):
            raise BlockingIOError
        path.unlink()
        return True
    return False


def _try_lock(file: IO[Any], kind: int) -> bool | None:
    """False if someone else holds the lock, and None if the file system has no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


def _draft_path(folder: Path, token: str) -> Path:
    return folder / f"manifest-{token}.draft"


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load(
    folder: Path | None,
    new: Callable[[], Loaded],
    fill: Callable[[Path, Manifest, Loaded], None],
    all_gather: AllGather = lambda item: [item],
    is_first: bool = True,
) -> tuple[Loaded, Manifest | None]:
    """Call ``new``, and ``fill`` its result from ``folder``, if any. A collective of the servers.

    Servers that share the first server's folder load the checkpoint that it chose, even if a save
    replaces that checkpoint meanwhile. If one server fails, all raise.
    """
    for _ in range(_MOST_ATTEMPTS):
        loaded, manifest, failure = new(), None, None
        with contextlib.ExitStack() as locks:
            try:
                manifest = _read_and_hold(folder, locks) if folder else None
            except ConfigError as error:
                failure = error
            chosen = all_gather(manifest if is_first else None)[0]
            if folder and manifest:
                if chosen and (folder / chosen.first_part).exists():
                    manifest = chosen
                failure = _failure_to_load(folder, manifest, fill, loaded)
            failures = list(filter(None, all_gather(failure)))
        if not failures:
            return loaded, manifest
        if not isinstance(failures[0], _Replaced):
            break
    raise ConfigError(str(failures[0]))


class _Replaced(ConfigError):
    """The checkpoint was replaced and removed while it was being read."""


def _read_and_hold(folder: Path, locks: contextlib.ExitStack) -> Manifest:
    manifest = Manifest.read(folder)
    path = folder / manifest.first_part
    with contextlib.suppress(OSError):  # loading will find out what is wrong
        if path.is_file():
            _try_lock(locks.enter_context(path.open("rb")), fcntl.LOCK_SH)
    return manifest


def _failure_to_load(
    folder: Path, manifest: Manifest, fill: Callable[[Path, Manifest, Loaded], None], loaded: Loaded
) -> ConfigError | None:
    try:
        fill(folder, manifest, loaded)
    except ConfigError as error:
        with contextlib.suppress(ConfigError):
            if Manifest.read(folder).first_part != manifest.first_part:
                return _Replaced(
                    f"The checkpoint in {folder} was replaced {_MOST_ATTEMPTS} times while it was "
                    "being read, since locks do not work there. Save less often, or stop the saver."
                )
        return error
    return None
