"""Stores made of files: in a shared folder, or at any fsspec URL."""

import contextlib
import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import quote

from rolemaker._util.text import FLAGS
from rolemaker._util.wording import without_secrets
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.store.base import Store

_CREDENTIALS = ("user", "username", "password", "key", "secret", "token")
_WITH_BUCKETS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss")


def _relative(key: str) -> str:
    """A key as a path that stays under the folder. Dots are escaped, since ours start a suffix."""
    return "/".join(quote(part, safe="").replace(".", "%2E") or "%" for part in key.split("/"))


def _unique() -> str:
    return os.urandom(8).hex()


class FolderStore(Store):
    """One file for each key, on a file system with atomic renames and working locks."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._seen: set[Path] = set()  # paths that are known to exist
        with self._failing_clearly():
            self._make(self._folder)

    def get(self, key: str) -> bytes | None:
        with self._failing_clearly(), contextlib.suppress(FileNotFoundError):
            path = self._path(key, ".value")
            return path.read_bytes() if self._is_listed(path) else None
        return None

    def set(self, key: str, value: bytes) -> None:
        with self._failing_clearly():
            draft = self._path(key, f".{_unique()}.draft")
            self._make(draft.parent)
            draft.write_bytes(value)
            draft.replace(self._path(key, ".value"))

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        with self._failing_clearly():
            path = self._path(key, ".lock")
            self._make(path.parent)
            with path.open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel drops it if this process dies
                if self.get(key) == expected:
                    self.set(key, value)
                return self.get(key)

    def add_item(self, key: str, item: bytes) -> None:
        self.set(f"{key}/{_unique()}", item)

    def items(self, key: str) -> list[bytes]:
        with self._failing_clearly(), contextlib.suppress(FileNotFoundError):
            folder = self._path(key)
            names = os.listdir(folder) if self._is_listed(folder) else []
            return [(folder / name).read_bytes() for name in names if name.endswith(".value")]
        return []

    def discard(self, prefix: str) -> None:
        shutil.rmtree(self._path(prefix), ignore_errors=True)

    def _path(self, key: str, suffix: str = "") -> Path:
        return self._folder / (_relative(key) + suffix)

    def _is_listed(self, path: Path) -> bool:
        """Whether ``path`` exists, by listing its folder.

        After a failed look-up by name, NFS would go on denying that it exists for up to a minute.
        """
        if path in self._seen:
            return True
        with contextlib.suppress(PermissionError):  # the folder may be usable but not listable
            if not (self._is_listed(path.parent) and path.name in os.listdir(path.parent)):
                return False
        self._seen.add(path)
        return True

    def _make(self, folder: Path) -> None:
        """Create ``folder`` from the top down, so that NFS caches no failed look-up of a name."""
        if folder in self._seen and folder.is_dir():
            return
        for each in (*reversed(folder.parents), folder):
            with contextlib.suppress(OSError):  # most are there; the last shows any real trouble
                each.mkdir()
        folder.mkdir(exist_ok=True)
        self._seen.add(folder)

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RendezvousError(
                f"The store folder {self._folder} is unusable ({error}). "
                "Choose one that every process can write to."
            ) from None


class RemoteStore(Store):
    """One file for each key, through fsspec. Writes may not be atomic, so each has a checksum."""

    can_compare_set = False

    def __init__(self, url: str, **options: Any) -> None:
        self._shown = without_secrets(url)
        self._lock = Lock()
        self._items: dict[str, bytes] = {}  # an item never changes, so it is read once
        try:
            import fsspec

            options = {name: _typed(name, value) for name, value in options.items()}
            with self._failing_clearly():
                self._files, self._root = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
                has_bucket = self._has_bucket()
        except ImportError as error:
            raise ConfigError(
                f"{self._shown} needs fsspec and its driver ({error}). Install them, starting with "
                "'pip install fsspec'; for the embedded store, write just host:port."
            ) from None
        if not has_bucket:
            raise ConfigError(f"The bucket of {self._shown} does not exist. Correct or create it.")

    def _has_bucket(self) -> bool:
        """False if the URL's bucket is missing. Making our folders would create a mistyped one."""
        if self._shown.partition("://")[0].lower() in _WITH_BUCKETS:
            try:
                with contextlib.suppress(PermissionError):  # access may be to the prefix alone
                    self._files.info(self._root.partition("/")[0])
            except FileNotFoundError:
                return False
        return True

    def get(self, key: str) -> bytes | None:
        with self._failing_clearly():
            return self._read(self._path(key) + ".value")

    def set(self, key: str, value: bytes) -> None:
        with self._failing_clearly():
            path = self._path(key) + ".value"
            folder = path.rpartition("/")[0]
            for _ in range(path.count("/")):  # another process may be making the same folders
                with contextlib.suppress(Exception):
                    self._files.invalidate_cache()
                    self._files.makedirs(folder, exist_ok=True)
                    break
            self._files.pipe_file(path, value + _checksum(value))

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        raise ConfigError(
            f"{self._shown} cannot compare-and-set, so it serves static joins only. "
            "Use c10d, etcd or a shared folder."
        )

    def add_item(self, key: str, item: bytes) -> None:
        self.set(f"{key}/{_unique()}", item)

    def items(self, key: str) -> list[bytes]:
        with self._failing_clearly():
            folder = self._path(key)
            names = self._files.ls(folder, detail=False) if self._files.exists(folder) else []
            paths = [f"{folder}/{name.rpartition('/')[2]}" for name in names]  # some give no folder
            for path in paths:
                if path not in self._items and (item := self._read(path)):
                    self._items[path] = item
            return [self._items[path] for path in paths if path in self._items]

    def discard(self, prefix: str) -> None:
        with contextlib.suppress(RendezvousError), self._failing_clearly():
            self._files.rm(self._path(prefix), recursive=True)

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{_relative(key)}"

    def _read(self, path: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            data: bytes = self._files.cat_file(path) if self._files.exists(path) else b""
            if data[-8:] == _checksum(data[:-8]):
                return data[:-8]
        return None

    @contextlib.contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        with self._lock:
            try:
                if hasattr(self, "_files"):
                    self._files.invalidate_cache()
                yield
            except ImportError:
                raise
            except Exception as error:  # each driver has errors of its own
                raise RendezvousError(
                    f"The store at {self._shown} is unusable ({error!r}). "
                    "Check its address, and that every process may write there."
                ) from None


def _typed(name: str, option: Any) -> Any:
    """Convert "true", "false" and the like from a URL: as text, even "false" would be true."""
    if not isinstance(option, str) or name.endswith(_CREDENTIALS):
        return option
    return FLAGS.get(option.lower(), option)


def _checksum(value: bytes) -> bytes:
    return b"%08x" % zlib.crc32(value)
