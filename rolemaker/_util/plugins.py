"""Loading what other packages offer through entry points, one at a time and only when needed."""

import warnings
from collections.abc import Iterable
from typing import Any

from rolemaker.errors import ConfigError


def _entry_points(group: str) -> dict[str, Any]:
    from importlib.metadata import entry_points  # slow to import

    return {entry.name.lower(): entry for entry in entry_points(group=group)}


def names(group: str) -> list[str]:
    return sorted(_entry_points(group))


def load(group: str, name: str, built_in: Iterable[str] = ()) -> Any:
    entries = _entry_points(group)
    if name not in entries:
        known = ", ".join(dict.fromkeys([*built_in, *sorted(entries)]))
        raise ConfigError(f"{name!r} is not in {group}. Use one of: {known}.")
    try:
        return entries[name].load()
    except Exception as error:
        raise ConfigError(
            f"The plugin {name!r} of {group} ({entries[name].value}) failed to load: {error!r}. "
            "Repair or uninstall its package."
        ) from error


def warn_skipped(error: ConfigError) -> None:
    warnings.warn(str(error), RuntimeWarning, stacklevel=2)
