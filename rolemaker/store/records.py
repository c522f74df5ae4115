"""What is kept in stores: JSON, checked as it is read."""

import json
from typing import Any

from rolemaker.store.errors import RendezvousStateError


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), sort_keys=True).encode()


def decode(data: bytes, **fields: Any) -> dict[str, Any]:
    """A JSON object that has each of ``fields`` with the given type."""
    try:
        value = json.loads(data)
        if all(isinstance(value[name], kind) for name, kind in fields.items()):
            return dict(value)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise RendezvousStateError(
        f"The store holds {data!r:.80}, which this version of rolemaker did not write. "
        "Use another job id, or clear the store."
    )
