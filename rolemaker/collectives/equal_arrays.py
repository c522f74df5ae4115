"""all_gather and broadcast on one host, when every member has an ``out``.

All then know the one dtype and shape, so nothing is announced, and the views are made once. A
member that has ``out`` guesses that all do; if it is wrong, they try again with announcements.
"""

from typing import Any

import numpy as np

from rolemaker.backends.base import Array, CopyKernel
from rolemaker.collectives import buffers
from rolemaker.collectives.buffers import BFLOAT16, Spec
from rolemaker.collectives.communicator import Bound, Communicator
from rolemaker.collectives.movement import gathered_shapes, signature_of
from rolemaker.collectives.signatures import Signature, signature


def bind(comm: Communicator, call: str, root: int | None, x: Any, out: Any) -> Bound | None:
    """None if these arguments need announcing."""
    array, form = target, out_form = buffers.writable(out)
    if x is not out:
        if not buffers.is_plain_array(x):
            return None
        array, form = buffers.view(x)
        if np.may_share_memory(array, target):
            return None
    specs = (form, array.dtype, array.shape), (out_form, target.dtype, target.shape)
    prepared = comm.prepare(_prepare, call, root, *specs)
    if prepared is None or not target.flags.c_contiguous:
        return None
    return _run, (comm, *prepared, array, target, out)


def _prepare(
    comm: Communicator, call: str, root: int | None, spec: Spec, out_spec: Spec
) -> tuple[CopyKernel, Signature] | None:
    (form, dtype, shape), (out_form, out_dtype, out_shape) = spec, out_spec
    shapes = [shape] if root is not None else gathered_shapes(shape, comm.size)
    is_alike = (dtype, form == BFLOAT16) == (out_dtype, out_form == BFLOAT16)
    if not (
        is_alike and out_shape in shapes and dtype.kind in "biufc" and comm.backend.prepare_copy
    ):
        return None
    general = signature_of(call, root)
    agreed = signature(call, " ".join([*general.parts, buffers.describe(spec)]))
    kernel = comm.backend.prepare_copy(dtype, shape, root)
    return kernel, agreed._replace(general=general.fingerprint)


def _run(
    comm: Communicator, kernel: CopyKernel, agreed: Signature, x: Array, target: Array, out: Any
) -> Any:
    if not kernel(agreed.fingerprint, x, target):
        comm.disagree(agreed)
    return out
