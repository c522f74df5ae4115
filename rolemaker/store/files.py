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

from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.store.base import Store
from rolemaker.wording import without_secrets


def _relative(key: str) -> str:
    """A path that stays under the folder, and has no dot, which marks our own files."""
    return "/".join(quote(part, safe="").replace(".", "%2E") or "%" for part in key.split("/"))


def _unique() -> str:
    return os.urandom(8).hex()


class FolderStore(Store):
    """One file for each key, on a file system with atomic renames and working locks."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        with self._failing_clearly():
            self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        with self._failing_clearly(), contextlib.suppress(FileNotFoundError):
            return self._path(key, ".value").read_bytes()
        return None

    def set(self, key: str, value: bytes) -> None:
        with self._failing_clearly():
            draft = self._path(key, f".{_unique()}.draft")
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(value)
            draft.replace(self._path(key, ".value"))

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        with self._failing_clearly():
            path = self._path(key, ".lock")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel drops it if this process dies
                if self.get(key) == expected:
                    self.set(key, value)
                return self.get(key)

    def add_item(self, key: str, item: bytes) -> None:
        self.set(f"{key}/{_unique()}", item)

    def items(self, key: str) -> list[bytes]:
        with self._failing_clearly(), contextlib.suppress(FileNotFoundError):
            return [path.read_bytes() for path in self._path(key).glob("*.value")]
        return []

    def discard(self, prefix: str) -> None:
        shutil.rmtree(self._path(prefix), ignore_errors=True)

    def _path(self, key: str, suffix: str = "") -> Path:
        return self._folder / (_relative(key) + suffix)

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

            with self._failing_clearly():
                self._files, self._root = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
        except ImportError as error:
            raise ConfigError(
                f"{self._shown} needs fsspec and its driver ({error}). Install them, starting with "
                "'pip install fsspec'; for the embedded store, write just host:port."
            ) from None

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


def _checksum(value: bytes) -> bytes:
    return b"%08x" % zlib.crc32(value)
