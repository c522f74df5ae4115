"""The user's own state in a checkpoint: JSON values, with arrays anywhere among them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rolemaker.collectives.buffers import MOST_DEPTH, Array
from rolemaker.errors import ConfigError
from rolemaker.ps import arguments, parts
from rolemaker.ps.manifest import MANIFEST, Manifest, damaged, part_name
from rolemaker.ps.shard import Column

_MOST_JSON_BYTES = 16 << 20  # every reader of the checkpoint must parse these

Keys = tuple[str | int, ...]  # the way to a value


class Extra:
    """The ``extra`` of a save, which is checked here before anything is written."""

    def __init__(self, given: Mapping[str, Any] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise ConfigError(f"extra is {given!r:.60}. Give a dict of JSON values and arrays.")
        self._arrays: dict[Keys, Array] = {}
        self._values = self._as_json(given or {}, ())
        if len(json.dumps(self._values)) > _MOST_JSON_BYTES:
            raise ConfigError(
                f"extra has more than {_MOST_JSON_BYTES >> 20} MiB of JSON. Put long lists in "
                "arrays, which have no limit."
            )

    def _as_json(self, value: Any, keys: Keys) -> Any:
        """The value as JSON. Each array is set aside, and None takes its place."""
        if len(keys) > MOST_DEPTH:
            raise ConfigError("extra holds itself, or is nested too deeply. Flatten it.")
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return float(value) if value.dtype.kind == "f" else value.item()
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | tuple):
            return [self._as_json(item, (*keys, at)) for at, item in enumerate(value)]
        if isinstance(value, Mapping):
            if odd := [key for key in value if not isinstance(key, str)]:
                raise ConfigError(
                    f"{_place(keys)} has the key {odd[0]!r:.60}. Use strings as keys."
                )
            return {key: self._as_json(item, (*keys, key)) for key, item in value.items()}
        if hasattr(value, "__array__") or hasattr(value, "__dlpack__"):
            array = arguments.as_array(value)
            if array.dtype.kind in "biufcSUmM":
                self._arrays[keys] = array
                return None
        raise ConfigError(
            f"{_place(keys)} is {value!r:.60}. A checkpoint holds no pickle: give numbers, "
            "strings, lists, dicts and arrays of numbers or text."
        )

    def write(self, folder: Path, token: str, servers: int) -> dict[str, Any]:
        """Write the arrays, named as if by one more server. Returns the entry for the manifest."""
        arrays = [
            parts.write(folder / part_name(token, servers, 0, at), Column(x.dtype, x.shape, [x]))
            | {"path": list(keys)}
            for at, (keys, x) in enumerate(self._arrays.items())
        ]
        return {"values": self._values, "arrays": arrays}


def read(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """The saved ``extra``. This puts the arrays into ``manifest.extra`` in place."""
    values: dict[str, Any] = manifest.extra["values"]
    for file in manifest.extra["arrays"]:
        array = parts.read(folder, file).copy()
        try:
            holder: Any = values
            *keys, last = file["path"]
            for key in keys:
                holder = holder[key]
            if not isinstance(holder, dict | list) or holder[last] is not None:
                raise LookupError
            holder[last] = array
        except (LookupError, TypeError, ValueError):
            raise damaged(folder / MANIFEST) from None
    return values


def _place(keys: Keys) -> str:
    return "extra" + "".join(f"[{key!r}]" for key in keys)
