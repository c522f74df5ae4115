"""reduce: only the root gets the combined result. The others' ``out`` is ignored."""

from typing import Any

from rolemaker.collectives import numbers, reduction
from rolemaker.collectives.buffers import check_rank
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.operands import NUMBERS, op_name


def bind(comm: Communicator, hint: Any, x: Any, op: str, root: int, out: Any) -> Bound:
    root = check_rank("root", root, comm.size)
    out = out if root == comm.rank else None
    if isinstance(x, NUMBERS):
        return numbers.bind(comm, x, op_name(op), out, None, root)
    return reduction.bind(comm, hint, "reduce", x, op, out, None, root)
