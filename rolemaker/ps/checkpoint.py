"""The files of a checkpoint: .npy parts and a manifest. docs/parameter-server.md has the format."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps.shards import DenseShard, Shard
from rolemaker.ps.tables import TableSpec, spec_of

FORMAT = 1
MANIFEST = "manifest.json"
PART_NAME = re.compile(r"part-([0-9a-f]{12})-\d+-\d+-\d+\.npy")  # the group is the save's token
_MANIFEST_START = re.compile(rb'\{\s*"format":\s*\d+,\s*"sha256":\s*"[0-9a-f]{64}",\s*"content":')


class Manifest(NamedTuple):
    """What one checkpoint holds, and in which files."""

    step: int
    tables: dict[str, Any]

    @classmethod
    def of(
        cls,
        step: int,
        forms: Mapping[str, TableSpec],
        updates: Mapping[str, int],
        parts: Sequence[Mapping[str, Any]],
    ) -> "Manifest":
        """``parts`` has what ``write_part`` returned on each server."""
        tables = {
            name: {**form._asdict(), "updates": updates[name], "parts": [p[name] for p in parts]}
            for name, form in forms.items()
        }
        return cls(step, tables)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise NewerFormat(
                    f"{path} has format {stored['format']}, but this rolemaker reads up to "
                    f"{FORMAT}. Upgrade rolemaker."
                )
            if stored["sha256"] == _digest(stored["content"]):
                return cls(int(stored["content"]["step"]), stored["content"]["tables"])
        except OSError as error:
            raise ConfigError(
                f"{path} cannot be read ({error.strerror}). Give the folder that was passed to "
                "save(), on a file system that every server shares."
            ) from None
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, RecursionError):
            pass
        raise _damaged(path)

    def encode(self) -> bytes:
        content = self._asdict()
        stored = {"format": FORMAT, "sha256": _digest(content), "content": content}
        return json.dumps(stored, indent=1).encode()

    @property
    def file_names(self) -> set[str]:
        return {file["name"] for file in self._files()}

    @property
    def first_part(self) -> str:
        name = PART_NAME.fullmatch(min(self.file_names, default=""))
        return first_part(name[1] if name else "")

    def summary(self) -> str:
        """Equal for checkpoints of the same data, whichever save wrote them."""
        return f"step {self.step}, data {_digest([f['sha256'] for f in self._files()])[:12]}"

    def _files(self) -> list[dict[str, str]]:
        parts = (part for name in sorted(self.tables) for part in self.tables[name]["parts"])
        return [file for part in parts for file in part["files"]]


class NewerFormat(ConfigError):
    """A later rolemaker wrote the checkpoint."""


def check_replaceable(folder: Path) -> None:
    """Raise unless a save may overwrite the manifest: there is none, or one of this format."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return
    try:
        if path.is_file():
            Manifest.read(folder)
            return
    except NewerFormat:
        raise
    except ConfigError:
        with path.open("rb") as file:
            if _MANIFEST_START.match(file.read(1024)):
                return  # damaged, but ours
    raise ConfigError(
        f"{path} is not a checkpoint's manifest, and saving would overwrite it. "
        "Move it away, or save to another folder."
    )


def first_part(token: str) -> str:
    """The name of a file that every save has."""
    return _part_name(token, 0, 0, 0)


def _part_name(token: str, server: int, table: int, array: int) -> str:
    return f"part-{token}-{server}-{table}-{array}.npy"


def write_part(
    folder: Path, token: str, server: int, shards: Mapping[str, Shard]
) -> dict[str, Any]:
    """One server's files, under names that no other save has. Returns their entries."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for number, (name, shard) in enumerate(shards.items()):
        files = []
        for at, array in enumerate(shard.saved()):
            path = folder / _part_name(token, server, number, at)
            with path.open("wb") as file:
                writer = _HashingWriter(file)
                np.save(writer, array, allow_pickle=False)
                writer.flush()
            files.append({"name": path.name, "sha256": writer.digest.hexdigest()})
        start = shard.start if isinstance(shard, DenseShard) else 0
        entries[name] = {"start": start, "files": files}
    return entries


class _HashingWriter:
    """Given a real file, NumPy writes past Python, and can miss that the disk is full."""

    def __init__(self, file: BinaryIO) -> None:
        self.digest = hashlib.sha256()
        self._file = file

    def write(self, data: bytes) -> None:
        self.digest.update(data)
        self._file.write(data)

    def flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())


def load(folder: Path, manifest: Manifest, shards: Mapping[str, Shard]) -> None:
    """Fill the shards, whatever number of servers saved them."""
    saved = {
        name: TableSpec(*map(table.get, TableSpec._fields))._replace(shape=tuple(table["shape"]))
        for name, table in manifest.tables.items()
    }
    for name in sorted(saved.keys() | shards.keys()):
        wanted = spec_of(shards[name].table) if name in shards else None
        if saved.get(name) != wanted:
            raise ConfigError(
                f"In {folder}, the table {name!r} is {saved.get(name) or 'absent'}; here it is "
                f"{wanted or 'absent'}. Serve the same tables as were saved."
            )
    for name, shard in shards.items():
        shard.updates = manifest.tables[name]["updates"]
        for part in manifest.tables[name]["parts"]:
            shard.load([_read_array(folder, **file) for file in part["files"]], part["start"])


def _read_array(folder: Path, name: str, sha256: str) -> Array:
    path = folder / name
    try:
        if PART_NAME.fullmatch(name) and path.is_file() and _sha256(path) == sha256:
            array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
            return array
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read ({error.strerror}). Mend that, or restore from another "
            "checkpoint."
        ) from None
    raise _damaged(path)


def _damaged(path: Path) -> ConfigError:
    return ConfigError(f"{path} is damaged or missing. Restore from another checkpoint.")


def _digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
