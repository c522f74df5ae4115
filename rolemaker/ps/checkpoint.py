"""Writing a server's shards to a checkpoint, and filling them from one."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rolemaker._util.wording import listed
from rolemaker.errors import ConfigError
from rolemaker.ps import parts
from rolemaker.ps.dense import DenseShard
from rolemaker.ps.manifest import MANIFEST, Manifest, damaged, description, part_name
from rolemaker.ps.shards import AnyShard, Shards
from rolemaker.ps.sparse import RepeatedIds
from rolemaker.ps.tables import spec_of


def write_part(
    folder: Path, token: str, server: int, shards: Mapping[str, AnyShard]
) -> dict[str, Any]:
    """One server's files, under names that no other save has. Returns its tables' entries."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = {}
    for number, (name, shard) in enumerate(shards.items()):
        files = [
            parts.write(folder / part_name(token, server, number, at), column)
            for at, column in enumerate(shard.columns())
        ]
        part = {"start": shard.start, "files": files}
        entries[name] = description(shard.table) | {"updates": shard.updates, "parts": [part]}
    return entries


def joined(written: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A manifest's tables, from what ``write_part`` returned on each server."""
    return {
        name: entry | {"parts": [part for each in written for part in each[name]["parts"]]}
        for name, entry in written[0].items()
    }


def restore(folder: Path, manifest: Manifest, shards: Shards) -> None:
    """Fill the shards, whatever number of servers saved them."""
    by_name = shards.by_name
    for name in sorted(manifest.tables.keys() | by_name.keys()):
        saved = manifest.spec(name) if name in manifest.tables else None
        wanted = spec_of(by_name[name].table) if name in by_name else None
        if saved != wanted:
            raise ConfigError(
                f"In {folder}, the table {name!r} is {saved or 'absent'}; here it is "
                f"{wanted or 'absent'}. Serve the same tables as were saved, or take only the "
                "values of those that match, with warm_start=."
            )
    for name, shard in by_name.items():
        shard.updates = manifest.tables[name]["updates"]
        _fill(folder, manifest, shard, with_state=True)


def warm_start(folder: Path, manifest: Manifest, shards: Shards) -> None:
    """Load only the values, and only of the tables whose names match."""
    names = shared_names(manifest.tables, shards.by_name, str(folder))
    for name in names:
        saved, wanted = manifest.spec(name), spec_of(shards.by_name[name].table)
        is_float = np.dtype(wanted.dtype).kind == "f"
        may_cast = np.can_cast(saved.dtype, wanted.dtype, "same_kind" if is_float else "safe")
        if (saved.is_sparse, saved.shape) != (wanted.is_sparse, wanted.shape) or not may_cast:
            raise ConfigError(
                f"In {folder}, the table {name!r} is {saved}; here it is {wanted}. Give it the "
                "same shape and kind of dtype, or another name, so that it starts afresh."
            )
    for name in names:
        _fill(folder, manifest, shards.by_name[name], with_state=False)


def shared_names(given: Collection[str], served: Collection[str], source: str) -> list[str]:
    """The names that a warm start has in common with the tables. Having none is an error."""
    if names := [name for name in served if name in given]:
        return names
    raise ConfigError(
        f"{source} has {listed(map(repr, given))}, but the tables are {listed(map(repr, served))}. "
        "A warm start needs at least one name that matches."
    )


def _fill(folder: Path, manifest: Manifest, shard: AnyShard, with_state: bool) -> None:
    for part in parts.of_table(folder, manifest, shard.name, with_state):
        if isinstance(shard, DenseShard):
            shard.load(part.arrays, part.start)
            continue
        try:
            shard.load(part.ids, part.arrays, part.last_use if with_state else 0)
        except RepeatedIds:
            raise damaged(folder / MANIFEST) from None
