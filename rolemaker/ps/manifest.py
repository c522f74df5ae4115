"""What one checkpoint holds, and in which files. docs/checkpoints.md has the formats."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rolemaker.errors import ConfigError
from rolemaker.ps.tables import Normal, Sparse, Table, TableSpec, Uniform, spec_of

FORMAT = 2
MANIFEST = "manifest.json"
PART_NAME = re.compile(r"part-([0-9a-f]{12})-\d+-\d+-\d+\.npy")  # the group is the save's token

_START = re.compile(rb'\{\s*"format":\s*\d+,\s*"sha256":\s*"[0-9a-f]{64}",\s*"content":')
_MOST_BYTES = 256 << 20  # of a manifest: enough for a million files
_MOST_FOREIGN_BYTES = 1 << 20  # the most read from a file that does not begin like a manifest
_RANDOM: dict[str, Any] = {"normal": Normal, "uniform": Uniform}
_DTYPE_NAME = re.compile(r"(float|u?int)\d+")


class NewerFormat(ConfigError):
    """A later rolemaker wrote the checkpoint."""


class Manifest(NamedTuple):
    step: int
    tables: dict[str, Any]
    extra: dict[str, Any]  # "values", and "arrays": files, each with its "path" within the values
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            stored = _parse(path)
            if (version := stored["format"]) <= FORMAT:
                _require(stored["sha256"] == _digest(stored["content"]))
                return cls._checked(stored["content"], version)
        except OSError as error:
            raise ConfigError(
                f"{path} cannot be read ({error.strerror}). Give the folder that was passed to "
                "save(), on a file system that every server shares."
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise damaged(path) from None
        raise NewerFormat(
            f"{path} has format {version}, but this rolemaker reads up to {FORMAT}. "
            "Upgrade rolemaker."
        )

    @classmethod
    def _checked(cls, content: Any, version: int) -> "Manifest":
        _require(version in (1, 2) and ("extra" in content) == (version == 2))
        extra = content.get("extra", {"values": {}, "arrays": []})
        manifest = cls(content["step"], content["tables"], extra, version)
        _require(_are_counts(manifest.step) and manifest.tables and type(extra["values"]) is dict)
        for name, table in manifest.tables.items():
            spec = manifest.spec(name)
            _require(type(spec.is_sparse) is bool and type(spec.optimizer) is str)
            _require(_are_counts(spec.slots, table["updates"], *spec.shape) and all(spec.shape))
            _require(_DTYPE_NAME.fullmatch(spec.dtype) and np.dtype(spec.dtype).itemsize)
            _require(table["parts"] and (len(spec.shape) == 1 or not spec.is_sparse))
            files = 1 + spec.slots + spec.is_sparse * version  # the ids, and in format 2 last use
            for part in table["parts"]:
                _require(_are_counts(part["start"]) and len(part["files"]) == files)
            manifest.initialiser(name)
        listed = manifest._table_files() + extra["arrays"]
        for file in listed:
            _require(PART_NAME.fullmatch(file["name"]) and type(file["sha256"]) is str)
        _require(len(listed) == len(manifest.file_names))
        return manifest

    def encode(self) -> bytes:
        content = {"step": self.step, "tables": self.tables}
        content |= {"extra": self.extra} if self.format > 1 else {}
        stored = {"format": self.format, "sha256": _digest(content), "content": content}
        text = json.dumps(stored, indent=1).encode()
        if len(text) > _MOST_BYTES:
            raise ConfigError("The checkpoint would have too many files. Use fewer, larger tables.")
        return text

    def spec(self, name: str) -> TableSpec:
        spec = TableSpec(*(self.tables[name][key] for key in TableSpec._fields))
        return spec._replace(shape=tuple(spec.shape))

    def initialiser(self, name: str) -> Sparse | None:
        """A table with the same initial rows. None for a dense one, and in format 1."""
        spec, table = self.spec(name), self.tables[name]
        if self.format < 2 or not spec.is_sparse:
            return None
        ((kind, given),) = table["init"].items()
        init = given
        if kind != "constant":
            first, second = (np.broadcast_to(np.array(each, float), spec.shape) for each in given)
            init = _RANDOM[kind](first, second)
        return Sparse(spec.shape[0], dtype=spec.dtype, init=init, seed=table["seed"])

    @property
    def file_names(self) -> set[str]:
        return {file["name"] for file in self._table_files() + self.extra["arrays"]}

    @property
    def first_part(self) -> str:
        name = PART_NAME.fullmatch(min(self.file_names, default=""))
        return first_part(name[1] if name else "")

    def summary(self) -> str:
        """A text that is equal for checkpoints of the same data, whichever save wrote them."""
        return f"step {self.step}, data {_digest([f['sha256'] for f in self._table_files()])[:12]}"

    def _table_files(self) -> list[dict[str, Any]]:
        parts = (part for name in sorted(self.tables) for part in self.tables[name]["parts"])
        return [file for part in parts for file in part["files"]]


def description(table: Table) -> dict[str, Any]:
    """A table's entry in the manifest, without its updates and parts."""
    entry: dict[str, Any] = spec_of(table)._asdict()
    if isinstance(table, Sparse):
        if isinstance(table.init, Normal):
            init = {"normal": _plain(table.init.std, table.init.mean)}
        elif isinstance(table.init, Uniform):
            init = {"uniform": _plain(table.init.low, table.init.high)}
        else:
            row = table.init.astype(float) if table.dtype.kind == "f" else table.init
            init = {"constant": (row[:1] if (row == row[0]).all() else row).tolist()}
        entry |= {"init": init, "seed": table.seed}
    return entry


def _plain(*parameters: Any) -> list[Any]:
    """The parameters as JSON. Each is a number, or a list with a number for each column."""
    return [np.asarray(each, float).tolist() for each in parameters]


def check_replaceable(folder: Path) -> None:
    """Raise unless a save may overwrite the manifest: there is none, or one of ours."""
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
            if _START.match(file.read(1024)):
                return  # damaged, but ours
    raise ConfigError(
        f"{path} is not a checkpoint's manifest, and saving would overwrite it. "
        "Move it away, or save to another folder."
    )


def first_part(token: str) -> str:
    """The name of a file that every save has."""
    return part_name(token, 0, 0, 0)


def part_name(token: str, server: int, table: int, array: int) -> str:
    return f"part-{token}-{server}-{table}-{array}.npy"


def damaged(path: Path) -> ConfigError:
    return ConfigError(f"{path} is damaged or missing. Restore from another checkpoint.")


def _parse(path: Path) -> Any:
    size = path.stat().st_size
    _require(path.is_file() and size <= _MOST_BYTES)  # opening a pipe would wait for ever
    with path.open("rb") as file:
        start = file.read(_MOST_FOREIGN_BYTES)
        return json.loads(start + (file.read() if _START.match(start) else b""))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < 2**63 for value in values)


def _digest(content: object) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
