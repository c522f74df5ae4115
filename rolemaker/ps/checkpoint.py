"""Checkpoints: a folder of .npy files and a manifest. docs/parameter-server.md has the format."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rolemaker.collectives.payload import Array
from rolemaker.errors import ConfigError
from rolemaker.ps.shards import DenseShard, Shard
from rolemaker.ps.tables import Form

FORMAT = 1
MANIFEST = "manifest.json"
_FILE_NAME = re.compile(r"part-[0-9a-f]{12}-\d+-\d+-\d+\.npy")


def write_part(
    folder: Path, token: str, server: int, shards: Mapping[str, Shard]
) -> dict[str, Any]:
    """One server's files, under names that no earlier checkpoint has. Returns their entries."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for number, (name, shard) in enumerate(shards.items()):
        files = []
        for at, array in enumerate(shard.saved()):
            path = folder / f"part-{token}-{server}-{number}-{at}.npy"
            with path.open("wb") as file:
                np.save(file, array, allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())
            files.append({"name": path.name, "sha256": _sha256(path)})
        start = shard.start if isinstance(shard, DenseShard) else 0
        entries[name] = {"start": start, "files": files}
    return entries


def commit(
    folder: Path,
    step: int,
    forms: Mapping[str, Form],
    updates: Mapping[str, int],
    parts: Sequence[Mapping[str, Any]],
) -> None:
    """Make the parts the folder's checkpoint, in one rename, and remove all older ones."""
    names = {file["name"] for part in parts for entry in part.values() for file in entry["files"]}
    if absent := names.difference(os.listdir(folder) if folder.is_dir() else ()):
        raise OSError(f"{min(absent)} is not there; the servers and this client must share it")
    tables = {
        name: {**form._asdict(), "updates": updates[name], "parts": [part[name] for part in parts]}
        for name, form in forms.items()
    }
    content = {"step": step, "tables": tables}
    draft = folder / (MANIFEST + ".draft")
    with draft.open("w") as file:
        json.dump(
            {"format": FORMAT, "sha256": _digest(content), "content": content}, file, indent=1
        )
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / MANIFEST)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # the rename must be on disk before the older files go
    finally:
        os.close(descriptor)
    for name in filter(_FILE_NAME.fullmatch, os.listdir(folder)):
        if name not in names:
            (folder / name).unlink(missing_ok=True)


def restore(folder: Path, shards: Mapping[str, Shard]) -> int:
    """Fill the shards, whatever number of servers saved them, and return the step."""
    content = _read_manifest(folder / MANIFEST)
    saved = {
        name: Form(*map(table.get, Form._fields))._replace(shape=tuple(table["shape"]))
        for name, table in content["tables"].items()
    }
    for name in sorted(saved.keys() | shards.keys()):
        wanted = shards[name].table._form if name in shards else None
        if saved.get(name) != wanted:
            raise ConfigError(
                f"In {folder}, the table {name!r} is {saved.get(name) or 'absent'}; here it is "
                f"{wanted or 'absent'}. Serve the same tables as were saved."
            )
    for name, shard in shards.items():
        shard.updates = content["tables"][name]["updates"]
        for part in content["tables"][name]["parts"]:
            shard.load([_read_array(folder, **file) for file in part["files"]], part["start"])
    return int(content["step"])


def _read_manifest(path: Path) -> Any:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise ConfigError(
                f"{path} has format {manifest['format']}, but this rolemaker reads up to {FORMAT}. "
                "Upgrade rolemaker."
            )
        if manifest["sha256"] == _digest(manifest["content"]):
            return manifest["content"]
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read ({error.strerror}). Give the folder that was passed to save(), "
            "on a file system that every server shares."
        ) from None
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, RecursionError):
        pass
    raise _damaged(path)


def _read_array(folder: Path, name: str, sha256: str) -> Array:
    path = folder / name
    if not (_FILE_NAME.fullmatch(name) and path.is_file() and _sha256(path) == sha256):
        raise _damaged(path)
    array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
    return array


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
