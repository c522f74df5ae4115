"""all_gather and broadcast on one host, when every member has an ``out``.

All then know the one dtype and shape, so nothing is announced, and the views are made once. A
member that has ``out`` guesses that all do; if it is wrong, they try again with announcements.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rolemaker.backends.base import Array
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import ARRAY, BFLOAT16
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.movement import gathered_shapes, signature_of
from rolemaker.collectives.signatures import signature


def bind(comm: Communicator, call: str, root: int | None, x: Any, out: Any) -> Bound | None:
    """None if these arguments need announcing."""
    if type(x) is type(out) is np.ndarray:
        array, form, target, out_form = x, ARRAY, out, ARRAY
    elif buffers.is_plain_array(x) and buffers.is_plain_array(out):
        (target, out_form), (array, form) = buffers.writable(out), buffers.view(x)
        array = target if x is out else array
    else:
        return None
    if not target.flags.carray or (x is not out and np.may_share_memory(array, target)):
        return None
    run = comm.prepared[
        _prepare, call, root, form, array.dtype, array.shape, out_form, target.dtype, target.shape
    ]
    return run and (run, (array, target, out))


def _prepare(
    comm: Communicator, call: str, root: int | None, *specs: Any
) -> Callable[[Array, Array, Any], Any] | None:
    form, dtype, shape, out_form, out_dtype, out_shape = specs
    shapes = [shape] if root is not None else gathered_shapes(shape, comm.size)
    is_alike = (dtype, form == BFLOAT16) == (out_dtype, out_form == BFLOAT16)
    prepare_copy = comm.backend.prepare_copy
    if not (is_alike and out_shape in shapes and dtype.kind in "biufc" and prepare_copy):
        return None
    kernel, general = prepare_copy(dtype, shape, root), signature_of(call, root)
    agreed = signature(call, " ".join([*general.parts, buffers.describe((form, dtype, shape))]))
    agreed = agreed._replace(general=general.fingerprint)

    def run(x: Array, target: Array, out: Any) -> Any:
        if not kernel(agreed.fingerprint, x, target):
            comm.disagree(agreed)
        return out

    return run
