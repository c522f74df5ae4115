"""A server's options, and the values that its tables start with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, checkpoint, checkpoint_folder
from rolemaker.ps.checkpoint_folder import as_folder
from rolemaker.ps.dense import DenseShard
from rolemaker.ps.saved import SavedTable
from rolemaker.ps.shards import AnyShard, Shards
from rolemaker.ps.sparse import RepeatedIds
from rolemaker.ps.tables import Sparse, Table

Folder = str | os.PathLike[str]
WarmStart = Folder | Mapping[str, Any]


class Options(NamedTuple):
    """As for ``serve``."""

    staleness: int | None = 0
    combine: str = "sum"
    restore: Folder | None = None
    warm_start: WarmStart | None = None
    quorum: int | None = None
    save_on_stop: Folder | None = None

    def summary(self) -> dict[str, Any]:
        """What servers and clients must agree on."""
        folders = ("restore", "warm_start", "save_on_stop")
        given = {name: getattr(self, name) is not None for name in folders}
        return self._asdict() | given


class Start(NamedTuple):
    shards: Shards
    server: int
    step: int = 0
    folder: Path | None = None
    origin: str = "no checkpoint"  # equal on servers that loaded the same data


def start(
    tables: Mapping[str, Table],
    options: Options,
    place: tuple[int, int],
    all_gather: checkpoint_folder.AllGather,
) -> Start:
    """Make this server's shards.

    ``place`` is its index and the number of servers, which use ``all_gather`` to agree on the
    checkpoint to load.
    """
    _check(tables, options)
    is_warm = options.restore is None and options.warm_start is not None
    source = options.warm_start if is_warm else options.restore
    folder = None if source is None or isinstance(source, Mapping) else as_folder(source)
    load = checkpoint.warm_start if is_warm else checkpoint.restore
    shards, manifest = checkpoint_folder.load(
        folder, lambda: Shards(tables, place), load, all_gather, is_first=place[0] == 0
    )
    if isinstance(source, Mapping):
        _check_no_rows_are_missed(source, tables)
        for name in checkpoint.shared_names(source, tables, "warm_start") if source else ():
            _load_arrays(shards.by_name[name], source[name])
    if manifest is None:
        return Start(shards, place[0])
    shards.now = 0 if is_warm else manifest.step
    return Start(shards, place[0], shards.now, folder, manifest.summary())


def _check_no_rows_are_missed(given: Mapping[str, Any], tables: Mapping[str, Table]) -> None:
    """An export, or torch's state_dict, may have a sparse table's arrays under longer names."""
    for name, table in tables.items():
        for key in (f"{name}.ids", f"{name}.weight"):
            if isinstance(table, Sparse) and key in given and key not in tables:
                raise ConfigError(
                    f"warm_start has {key!r}, which the table {name!r} would not use. "
                    f"Give {{{name!r}: (ids, rows)}} instead."
                )


def _load_arrays(shard: AnyShard, given: Any) -> None:
    name, table = shard.name, shard.table
    if isinstance(given, SavedTable):
        given = given.values if given.ids is None else (given.ids, given.values)
    if isinstance(shard, DenseShard):
        shard.load([arguments.as_values("warm_start", name, given, table.shape, table.dtype)], 0)
        return
    if isinstance(given, tuple) and len(given) == 2:
        ids, rows = arguments.as_ids(name, given[0]), arguments.as_array(given[1])
    else:  # a matrix, as torch keeps an embedding
        rows = arguments.as_array(given)
        if rows.ndim != 2:
            raise ConfigError(
                f"The warm start of {name!r} has shape {rows.shape}, but that is a sparse table. "
                "Give a tuple (ids, rows). A torch model loads its state before tables is called."
            )
        ids = np.arange(len(rows))
    arguments.check_fits("warm_start", name, rows, (*ids.shape, *table.shape), table.dtype)
    try:
        shard.load(ids.reshape(-1), [rows.reshape(-1, *table.shape)], 0)
    except RepeatedIds:
        raise ConfigError(f"The warm start of {name!r} repeats an id. Give each once.") from None


def _check(tables: Mapping[str, Table], options: Options) -> None:
    staleness, combine, restore, warm_start, quorum, _ = options
    is_named = isinstance(tables, Mapping) and all(isinstance(name, str) for name in tables)
    if not (is_named and tables and all(isinstance(table, Table) for table in tables.values())):
        raise ConfigError(f"tables is {tables!r:.80}. Give a dict such as {{'w': ps.Dense(10)}}.")
    if staleness is not None and not arguments.is_count(staleness):
        raise ConfigError(f"staleness is {staleness!r}. Give 0, a number of steps, or None.")
    if combine not in ("sum", "mean"):
        raise ConfigError(f"combine is {combine!r}. Use 'sum' or 'mean'.")
    if combine == "mean" and any(table.dtype.kind != "f" for table in tables.values()):
        raise ConfigError("A table of integers cannot take a mean. Use combine='sum', or floats.")
    if not isinstance(restore, str | os.PathLike | None):
        raise ConfigError(f"restore is {restore!r:.80}. Give a folder; arrays go to warm_start.")
    if not isinstance(warm_start, str | os.PathLike | Mapping | None):
        raise ConfigError(f"warm_start is {warm_start!r:.80}. Give a folder, or a dict of arrays.")
    if quorum is not None and not (arguments.is_count(quorum) and quorum):
        raise ConfigError(f"quorum is {quorum!r}. Give a number of workers from 1 up, or None.")
    if quorum and staleness != 0:
        raise ConfigError("quorum closes synchronous steps. Use it with staleness=0.")
