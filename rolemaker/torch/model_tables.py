"""Which tables a model needs, and their names."""

from typing import Any, Literal

import numpy as np
import torch

from rolemaker import ps
from rolemaker.errors import ConfigError
from rolemaker.torch import buffer_table
from rolemaker.torch.embedding import ServerRows


def tables(
    model: Any,
    *,
    dense: ps.Optimizer | None = None,
    sparse: ps.Optimizer | None = None,
    wire: Literal["float16", "bfloat16"] | None = None,
) -> dict[str, ps.Dense | ps.Sparse]:
    """The tables for ``ps.serve`` and ``ps.connect``, starting from the model's present values.

    ``dense`` is the optimizer of the parameters, and ``sparse`` that of each ``Embedding`` and
    ``EmbeddingBag``. Frozen parameters and buffers get tables too, so that all workers share them.
    """
    parameters, embeddings, buffers = parts_of(model)
    for keyword, optimizer, names in (("dense", dense, parameters), ("sparse", sparse, embeddings)):
        if names and optimizer is None:
            raise ConfigError(
                f"The model's {next(iter(names))!r} has no optimizer. "
                f"Pass one to tables, such as {keyword}=ps.Adagrad(0.05)."
            )
    made: dict[str, ps.Dense | ps.Sparse] = {}
    for name, parameter in parameters.items():
        dtype = _table_dtype(name, parameter)
        made[name] = ps.Dense(parameter.shape, dense, dtype=dtype, init=parameter, wire=wire)
    for name, module in embeddings.items():
        dtype, width = _table_dtype(name, module.rows), module.embedding_dim
        made[name] = ps.Sparse(
            width, sparse, dtype=dtype, init=module.init, seed=module.seed, wire=wire
        )
    return made | {name: buffer_table.table(name, buffer) for name, buffer in buffers.items()}


def parts_of(model: Any) -> tuple[dict[str, Any], dict[str, ServerRows], dict[str, Any]]:
    """The parameters, embeddings and buffers that have tables, each by the name of its table."""
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(
            f"model is of type {type(model).__name__}. Pass the torch.nn.Module itself."
        )
    embeddings = {
        name or "embedding": module
        for name, module in model.named_modules()
        if isinstance(module, ServerRows)
    }
    parameters = {name: each for name, each in model.named_parameters() if each.numel()}
    persistent = model.state_dict(keep_vars=True)
    buffers = {
        name: each for name, each in model.named_buffers() if name in persistent and each.numel()
    }
    # Integers cannot be trained, so they are kept as buffers are.
    for name, each in list(parameters.items()):
        if not (each.is_floating_point() or each.is_complex()):
            buffers[name] = parameters.pop(name)
    return parameters, embeddings, buffers


def _table_dtype(name: str, parameter: Any) -> Any:
    """float64 for such a parameter, and otherwise float32: 16 bits would lose small updates."""
    if parameter.is_complex():
        raise ConfigError(
            f"The parameter {name!r} is {parameter.dtype}. Keep it as real numbers, and use "
            "torch.view_as_complex in forward."
        )
    return np.float64 if parameter.dtype == torch.float64 else np.float32
