"""A module's buffer, such as batch norm's running mean, as a table.

The table has one row: the buffer's elements, then a count. Each worker pushes its own elements and
a count of 1, so the server can take their mean, whatever ``combine`` and the number of workers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rolemaker import ps
from rolemaker.errors import ConfigError

IDS = np.zeros(1, np.int64)


class MeanOfPushes:
    slots = 0

    def update(self, values: Any, gradient: Any, state: Sequence[Any], info: ps.Update) -> None:
        values[...] = gradient / gradient[:, -1:]


def table(name: str, buffer: Any) -> ps.Sparse:
    row = to_rows(name, buffer)[0]
    return ps.Sparse(len(row), MeanOfPushes(), dtype=np.float64, init=row)


def to_rows(name: str, buffer: Any) -> Any:
    buffer = buffer.detach().cpu()
    if buffer.is_complex() or buffer.layout != torch.strided or _is_too_large(buffer):
        raise ConfigError(
            f"The buffer {name!r} does not fit a dense array of float64, so the servers cannot "
            "keep it. Register it with persistent=False, and give it one value in every process."
        )
    return np.append(buffer.double().numpy(), 1.0)[None]


def from_rows(rows: Any, buffer: Any) -> Any:
    """The pulled values for ``buffer``. They get its shape only if their number fits it."""
    values = rows[0, :-1] if buffer.is_floating_point() else rows[0, :-1].round()
    return values.reshape(buffer.shape) if len(values) == buffer.numel() else values


def _is_too_large(buffer: Any) -> bool:
    return buffer.dtype == torch.int64 and not torch.equal(buffer.double().long(), buffer)
