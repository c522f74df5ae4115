"""all_reduce: every member gets the combined result."""

from typing import Any

import numpy as np

from rolemaker.collectives import numbers, reduction
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.operands import NUMBERS, op_name


def bind(comm: Communicator, hint: Any, x: Any, op: str, out: Any, weight: Any) -> Bound:
    if type(x) is not np.ndarray and isinstance(x, NUMBERS):
        return numbers.bind(comm, x, op_name(op), out, weight, None)
    return reduction.bind(comm, hint, "all_reduce", x, op, out, weight)
