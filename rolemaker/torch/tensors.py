"""torch.distributed's view of a tensor: so many elements of one dtype, whatever the shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rolemaker.errors import ConfigError
from rolemaker.torch.work import Finish

_OPS = {
    "SUM": "sum",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "AVG": "mean",
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def lacks(what: str) -> ConfigError:
    return ConfigError(
        f"The backend 'rolemaker' lacks {what}. Make that call on a group from "
        "torch.distributed.new_group(backend='gloo')."
    )


def op_of(options: Any) -> Any:
    """Our op for torch's reduction options, or for a bare ``ReduceOp``."""
    op = getattr(options, "reduceOp", dist.ReduceOp.SUM if options is None else options)
    name = getattr(op, "op", op).name
    if name not in _OPS:
        raise lacks(f"ReduceOp.{name}")
    return _OPS[name]


def flat(tensor: Any) -> Any:
    """A tensor's elements as a contiguous 1-D tensor. As with Gloo, writes bypass autograd."""
    if tensor.layout is not torch.strided:
        raise lacks(f"this call for a {tensor.layout} tensor")
    return tensor.data.contiguous().view(-1)


def receive_buffer(tensor: Any) -> tuple[Any, Finish | None]:
    """A flat buffer for a result that belongs in ``tensor``, and a function that copies it there.

    The function is None if ``tensor`` is contiguous, since the buffer is then a view of it.
    """
    elements = flat(tensor)
    if tensor.is_contiguous():
        return elements, None
    return elements, lambda _: fill([tensor], [elements])


def fill(tensors: Sequence[Any], values: Sequence[Any]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value.view(tensor.shape))


def sparse_part(tensor: Any) -> tuple[Any, Any]:
    """A sparse tensor's indices and values, to send."""
    tensor = tensor.detach().coalesce()
    # A view would be pickled with all of its storage.
    return tensor.indices().to("cpu", copy=True), tensor.values().to("cpu", copy=True)


def fill_with_sum(tensor: Any, parts: list[tuple[Any, Any]]) -> None:
    indices, values = zip(*parts, strict=True)
    total = torch.sparse_coo_tensor(
        torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=False
    )
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def describe(tensor: Any) -> str:
    return f"{tensor.numel()} of {str(tensor.dtype).removeprefix('torch.')}"
