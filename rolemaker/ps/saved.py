"""Reading a checkpoint with no job."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rolemaker._util.wording import listed
from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, checkpoint_folder, extra, parts
from rolemaker.ps.manifest import MANIFEST, Manifest, damaged
from rolemaker.ps.tables import Sparse, initial_values


@dataclass(eq=False)
class SavedTable:
    """One whole table of a checkpoint."""

    name: str
    ids: Any
    """The ids of a sparse table's rows, in ascending order. None for a dense table."""
    values: Array
    state: list[Array]
    """The optimizer's arrays, each in the shape of ``values``."""
    _initialiser: Sparse | None = field(default=None, repr=False)

    def lookup(self, ids: Any) -> Array:
        """The rows for ``ids``, in their shape. An id that was not saved gives its initial row."""
        if self.ids is None:
            raise ConfigError(f"The table {self.name!r} is dense. Use its values.")
        wanted = arguments.as_ids(self.name, ids)
        flat = wanted.ravel()
        places = self.ids.searchsorted(flat)
        is_saved = self.ids.searchsorted(flat, "right") > places
        rows = np.empty((flat.size, self.values.shape[1]), self.values.dtype)
        rows[is_saved] = self.values[places[is_saved]]
        if (unseen := flat[~is_saved]).size:
            if self._initialiser is None:
                raise ConfigError(
                    f"The table {self.name!r} has no row {unseen[0]}, and format 1 did not store "
                    "how rows begin. Restore the checkpoint, and save it again."
                )
            rows[~is_saved] = initial_values(self._initialiser, self.name, unseen)
        return rows.reshape(*wanted.shape, rows.shape[1])


@dataclass(eq=False)
class Checkpoint:
    """What ``load`` returns."""

    step: int = 0
    """The steps that were completed."""
    extra: dict[str, Any] = field(default_factory=dict)
    """As it was given to ``save``, with lists for tuples, and NumPy's arrays for tensors."""
    tables: dict[str, SavedTable] = field(default_factory=dict)


def load(folder: str | os.PathLike[str], tables: Collection[str] | None = None) -> Checkpoint:
    """Read what ``Client.save`` wrote, into memory.

    ``tables`` names those to read (default: all); with ``[]``, only ``step`` and ``extra`` are
    read.
    """
    names = [tables] if isinstance(tables, str) else tables

    def fill(path: Path, manifest: Manifest, loaded: Checkpoint) -> None:
        if absent := [name for name in names or () if name not in manifest.tables]:
            raise ConfigError(
                f"{path} has no table {absent[0]!r}. Use one of: {listed(manifest.tables)}."
            )
        loaded.step, loaded.extra = manifest.step, extra.read(path, manifest)
        for name in manifest.tables if names is None else names:
            loaded.tables[name] = _read_table(path, manifest, name)

    return checkpoint_folder.load(checkpoint_folder.as_folder(folder), Checkpoint, fill)[0]


def _read_table(folder: Path, manifest: Manifest, name: str) -> SavedTable:
    spec, saved = manifest.spec(name), list(parts.of_table(folder, manifest, name, True))
    columns = list(zip(*(part.arrays for part in saved), strict=True))
    if not spec.is_sparse:
        values, *state = (np.concatenate(c, dtype=spec.dtype).reshape(spec.shape) for c in columns)
        return SavedTable(name, None, values, state)
    given = np.concatenate([part.ids for part in saved], dtype=np.int64)
    ids, places = np.unique(given, return_inverse=True)
    if ids.size < given.size:
        raise damaged(folder / MANIFEST)
    by_part = np.split(places, np.cumsum([len(part.ids) for part in saved])[:-1])
    values, *state = arrays = [np.empty((ids.size, *spec.shape), spec.dtype) for _ in columns]
    for array, column in zip(arrays, columns, strict=True):
        for its_places, rows in zip(by_part, column, strict=True):
            array[its_places] = rows
    return SavedTable(name, ids, values, state, manifest.initialiser(name))
