"""Modules that look their rows up in a sparse table."""

from numbers import Integral
from typing import Any, Literal

import torch
from torch.nn import functional

from rolemaker import ps
from rolemaker.errors import ConfigError
from rolemaker.torch.row_gradient import RowGradient

_AS_IN_TORCH = ps.Normal(1.0)


class ServerRows(torch.nn.Module):
    """What ``Embedding`` and ``EmbeddingBag`` share."""

    def __init__(
        self,
        embedding_dim: int,
        *refused: Any,
        padding_idx: int | None = None,
        init: Any = _AS_IN_TORCH,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if refused:
            raise ConfigError(
                f"{type(self).__name__} takes any ids, so it has no number of rows. Give only the "
                f"width, as in {type(self).__name__}({refused[0]!r})."
            )
        ps.Sparse(embedding_dim, init=init, seed=seed)  # checks these arguments right away
        if not (padding_idx is None or isinstance(padding_idx, Integral)):
            raise ConfigError(f"padding_idx is {padding_idx!r}. Give an integer id, or None.")
        self.embedding_dim, self.padding_idx = embedding_dim, padding_idx
        self.init, self.seed = init, seed
        self.rows = RowGradient(torch.empty(0))
        self._source: tuple[ps.Client, str] | None = None

    def bind(self, client: ps.Client, table: str) -> None:
        """Look rows up in ``table`` from now on. ``ServerOptimizer`` calls this."""
        self._source = client, table
        if not isinstance(self.rows, RowGradient):  # load_state_dict(assign=True) replaces it
            self.rows = RowGradient(self.rows.data, self.rows.requires_grad)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, padding_idx={self.padding_idx}"

    def __getstate__(self) -> dict[str, Any]:
        """A connection cannot be copied, so a copy of the model is not bound."""
        return {**super().__getstate__(), "_source": None}

    def _look_up(self, ids: Any) -> tuple[Any, Any, int | None]:
        """Pull the distinct rows of ``ids`` into a small matrix.

        Returns each id's index in that matrix, the matrix, and the index of the padding row or
        None.
        """
        if self._source is None:
            raise ConfigError(
                f"{self} has no rows yet, since they are on the servers. First make "
                "rolemaker.torch.ServerOptimizer(model, client), with a model that holds it."
            )
        client, table = self._source
        _check_ids(ids, table)
        unique, places = ids.long().unique(return_inverse=True)
        padding = None
        if self.padding_idx is not None and self.padding_idx in unique:
            padding = int((unique < self.padding_idx).sum())
            unique = unique[unique != self.padding_idx]
        # A row is made by its first push, so a look-up that gets no gradient stores nothing.
        pulled = client.pull(table, unique.cpu().numpy(), create=False)
        rows = self.rows.track(unique, torch.as_tensor(pulled).to(ids.device, self.rows.dtype))
        if padding is not None:
            zeros = rows.new_zeros(1, self.embedding_dim)
            rows = torch.cat([rows[:padding], zeros, rows[padding:]])
        return places, rows, padding


class Embedding(ServerRows):
    """``torch.nn.Embedding`` for any int64 ids, with its rows on the servers.

    The id ``padding_idx`` gives zeros and has no row. ``init`` and ``seed`` are ``ps.Sparse``'s.
    """

    def forward(self, input: Any) -> Any:
        """A row for each id, on the ids' device."""
        return functional.embedding(*self._look_up(input))


class EmbeddingBag(ServerRows):
    """``torch.nn.EmbeddingBag`` for any int64 ids. Otherwise as ``Embedding``."""

    def __init__(
        self,
        embedding_dim: int,
        *refused: Any,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        init: Any = _AS_IN_TORCH,
        seed: int = 0,
    ) -> None:
        super().__init__(embedding_dim, *refused, padding_idx=padding_idx, init=init, seed=seed)
        if mode not in ("sum", "mean", "max"):
            raise ConfigError(f"mode is {mode!r}. Use 'sum', 'mean' or 'max'.")
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """One row for each bag: a row of 2-D ids, or a run of 1-D ids from one of ``offsets``."""
        places, rows, padding = self._look_up(input)
        return functional.embedding_bag(
            places,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def _check_ids(ids: Any, table: str) -> None:
    if not isinstance(ids, torch.Tensor):
        raise ConfigError(
            f"The ids for {table!r} are of type {type(ids).__name__}. Pass torch.as_tensor(ids)."
        )
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise ConfigError(
            f"The ids for {table!r} are {ids.dtype}. Keep them as torch.int64 from the start: "
            "a float cannot hold a large id."
        )
