"""The .npy files of a checkpoint."""

import hashlib
import io
import itertools
import math
import os
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rolemaker.collectives.buffers import Array, as_bytes
from rolemaker.errors import ConfigError
from rolemaker.ps.manifest import MANIFEST, Manifest, damaged
from rolemaker.ps.shard import Column


class Part(NamedTuple):
    """What one server saved of a table. Its arrays are mapped, not read."""

    start: int  # of a dense part, in the flat table
    ids: Any  # None if dense
    arrays: list[Array]  # the values, then the state
    last_use: int | Array


def write(path: Path, column: Column) -> dict[str, Any]:
    """Returns the file's entry in the manifest."""
    header, digest = io.BytesIO(), hashlib.sha256()
    fields = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with path.open("wb") as file:
        batches = (as_bytes(batch).data for batch in column.batches)
        for data in itertools.chain([header.getbuffer()], batches):
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return {"name": path.name, "sha256": digest.hexdigest(), "bytes": file.tell()}


def read(folder: Path, file: Mapping[str, Any]) -> Array:
    path = folder / file["name"]
    try:
        # A wrong size is seen without reading the file. Format 1 did not record it.
        if path.is_file() and file.get("bytes") in (None, path.stat().st_size):  # noqa: SIM102
            if _sha256(path) == file["sha256"]:
                return np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read ({error.strerror}). Mend that, or restore from another "
            "checkpoint."
        ) from None
    except (ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError):
        pass  # NumPy's ways to refuse a header
    raise damaged(path)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def of_table(folder: Path, manifest: Manifest, name: str, with_state: bool) -> Iterator[Part]:
    """A table's parts, checked against the manifest. Dense parts must cover it in order."""
    spec, covered = manifest.spec(name), 0

    def checked(file: Mapping[str, Any], dtype: str, rows: int | None, *row: int) -> Array:
        array = read(folder, file)
        shape = (*array.shape[:1], *row) if rows is None else (rows, *row)
        if array.dtype.name != dtype or array.shape != shape or not array.ndim:
            raise damaged(folder / file["name"])
        return array

    for entry in manifest.tables[name]["parts"]:
        files, ids, rows = entry["files"], None, None
        row = spec.shape if spec.is_sparse else ()
        last_use: int | Array = manifest.step
        if spec.is_sparse:
            ids, files = checked(files[0], "int64", None), files[1:]
            rows = len(ids)
            if manifest.format > 1 and with_state:
                last_use = checked(files[-1], "uint32", rows)
        arrays: list[Array] = []
        for file in files[: 1 + spec.slots * with_state]:
            arrays.append(checked(file, spec.dtype, len(arrays[0]) if arrays else rows, *row))
        if not spec.is_sparse:
            if entry["start"] != covered:
                raise damaged(folder / MANIFEST)
            covered += len(arrays[0])
        yield Part(entry["start"], ids, arrays, last_use)
    if not spec.is_sparse and covered != math.prod(spec.shape):
        raise damaged(folder / MANIFEST)
