"""The optimizer of a training loop whose updates are made by the servers."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from rolemaker import ps
from rolemaker.errors import ConfigError
from rolemaker.torch import buffer_table
from rolemaker.torch.model_tables import parts_of


class ServerOptimizer(torch.optim.Optimizer):
    """Keeps ``model`` equal to its ``tables``. Making one pulls them, and binds the embeddings.

    With a read-only client, only ``pull`` is of use.
    """

    # The base class is there for isinstance. Its state would be unused, so it is not initialised.
    def __init__(self, model: Any, client: ps.Client) -> None:
        if not isinstance(client, ps.Client):
            raise ConfigError(f"client is {client!r:.60}. Pass what ps.connect returns.")
        self._model, self._client = model, client
        self._parameters, self._embeddings, buffers = parts_of(model)
        self._pulled_buffers: dict[str, Any] = dict.fromkeys(buffers)
        self._versions: dict[str, int] = {}  # torch counts each tensor's changes in place
        self.pull()
        for name, embedding in self._embeddings.items():
            embedding.bind(client, name)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The same as the model's ``zero_grad``."""
        self._model.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Push the gradients, end the step and pull, in one round trip. Returns ``closure()``."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        pushes: dict[str, Any] = {}
        pulls: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                pushes[name] = parameter.grad
            if parameter.requires_grad or name in pushes:  # another worker may have used it
                pulls[name] = None
                self._check_is_unchanged(name)
        for name, embedding in self._embeddings.items():
            if embedding.rows.has_rows():
                pushes[name] = embedding.rows.grad, embedding.rows.ids
        for name, pulled in self._pulled_buffers.items():
            if not torch.equal(buffer := self._buffer(name), pulled.to(buffer)):
                pushes[name] = buffer_table.to_rows(name, buffer), buffer_table.IDS
                pulls[name] = buffer_table.IDS
        self._load(self._client.push_pull(pushes, step=True, pull=pulls))
        return loss

    def pull(self) -> None:
        """Fetch every parameter and buffer again: in an evaluator, or after ``client.sync()``."""
        pulls: dict[str, Any] = dict.fromkeys(self._parameters)
        pulls |= dict.fromkeys(self._pulled_buffers, buffer_table.IDS)
        pulls |= dict.fromkeys(self._embeddings, np.empty(0, np.int64))  # to check their widths
        self._load(self._client.pull(pulls))

    def _check_is_unchanged(self, name: str) -> None:
        if _version(self._parameters[name]) != self._versions[name]:
            raise ConfigError(
                f"The parameter {name!r} was changed in place, and the servers' values would undo "
                f"that. Make the change with client.assign({name!r}, values), then call "
                "optimizer.pull(). Pretrained weights go into the model before tables is called."
            )

    def _buffer(self, name: str) -> Any:
        """Looked up each time, since a module may replace the tensor."""
        return operator.attrgetter(name)(self._model)

    def _load(self, pulled: Mapping[str, Any]) -> None:
        for name, array in pulled.items():
            values = torch.as_tensor(array)
            if name in self._embeddings:
                _check_shape(name, values.shape[1:], (self._embeddings[name].embedding_dim,))
            elif name in self._parameters:
                _copy(name, values, self._parameters[name])
                self._versions[name] = _version(self._parameters[name])
            else:
                buffer = self._buffer(name)
                _copy(name, buffer_table.from_rows(values, buffer), buffer)
                self._pulled_buffers[name] = buffer.detach().clone()

    @property
    def param_groups(self) -> NoReturn:
        """Refused, so that a scheduler cannot seem to work."""
        raise ConfigError(
            "ServerOptimizer has no param_groups for a scheduler or a GradScaler, since the "
            "servers make the updates. For a schedule, give tables a function of the step as the "
            "rate, such as dense=ps.SGD(lambda step: 0.1 * 0.99**step)."
        )

    def state_dict(self, *_: object) -> NoReturn:
        """Refused: the state is on the servers."""
        raise ConfigError(
            "The state of a ServerOptimizer is on the servers. Save it with client.save(folder), "
            "and load it with restore=folder."
        )

    load_state_dict = state_dict

    def __repr__(self) -> str:
        return f"<ServerOptimizer of {type(self._model).__name__}>"


def _version(parameter: Any) -> int:
    return 0 if parameter.is_inference() else int(parameter._version)  # noqa: SLF001 (torch's)


def _copy(name: str, values: Any, target: Any) -> None:
    _check_shape(name, values.shape, target.shape)
    target.detach().copy_(values)


def _check_shape(name: str, served: Any, own: Any) -> None:
    if served != own:
        raise ConfigError(
            f"{name!r} has shape {tuple(own)} in this model, and {tuple(served)} on the servers. "
            "Build the same model in every process, and serve rolemaker.torch.tables(model, ...)."
        )
