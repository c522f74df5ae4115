"""Where autograd leaves the gradient of rows that live on the servers."""

import functools
import weakref
from typing import Any

import torch


class RowGradient(torch.nn.Parameter):
    """An empty parameter whose ``grad`` has one row for each of ``ids``.

    Since it is among the model's parameters, torch's own ways to zero, clip, freeze and cast
    them reach the rows too.
    """

    grad: Any = None  # hides torch's own attribute, which must have the parameter's shape
    ids: Any = None
    this_pass: tuple[tuple[Any, Any], ...] = ()  # the ids and gradient of each look-up
    _last_pass = this_pass
    _is_hooked = False

    def track(self, ids: Any, rows: Any) -> Any:
        """Return ``rows``, hooked so that a backward pass through them adds to ``grad``."""
        if self.requires_grad and not self._is_hooked:
            weak_self: Any = weakref.proxy(self)  # a cycle through a hook is never collected
            self.register_hook(functools.partial(RowGradient._end_pass, weak_self))
            self.register_post_accumulate_grad_hook(RowGradient._keep_pass)
            self._is_hooked = True
        return _Track.apply(self, ids, rows)

    # torch.autograd.grad makes a backward pass too, but must add nothing. It runs the first of
    # these hooks and not the second.

    def _end_pass(self, _: Any) -> None:
        self._last_pass, self.this_pass = self.this_pass, ()

    def _keep_pass(self) -> None:
        torch.Tensor.grad.__set__(self, None)
        found, self._last_pass = self._last_pass, ()
        for ids, grad in found:
            self._accumulate(ids, grad)

    def has_rows(self) -> bool:
        # zero_grad(set_to_none=False) leaves zeros, whose ids would otherwise pile up for ever.
        return self.grad is not None and bool(self.grad.any())

    def _accumulate(self, ids: Any, grad: Any) -> None:
        """Add ``grad`` to the rows of ``ids``, which must be distinct."""
        ids, grad = ids.to(self.device), grad.detach().to(self.device)
        if self.has_rows():
            ids, places = torch.cat([self.ids.to(self.device), ids]).unique(return_inverse=True)
            both = torch.cat([self.grad, grad])
            grad = grad.new_zeros(len(ids), grad.shape[1]).index_add_(0, places, both)
        self.ids, self.grad = ids, grad

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Without this, it would be unpickled as a plain parameter."""
        return RowGradient, (self.data, self.requires_grad)


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradient: RowGradient, ids: Any, rows: Any) -> Any:
        context.gradient, context.ids = gradient, ids
        return rows

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, None, None]:
        gradient = context.gradient
        if len(context.ids):
            gradient.this_pass += ((context.ids, grad),)
        return torch.zeros_like(gradient.data), None, None
