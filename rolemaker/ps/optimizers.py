"""What a server does with a push."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, Protocol

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError

Rate = float | Callable[[int], float]

_CHUNK = 1 << 18  # elements; bounds an update's temporary arrays, and keeps them in the cache


class Update(NamedTuple):
    """The circumstances of one update."""

    step: int
    """The step that the push belongs to, from 0."""
    number: int
    """How many updates the table has had, with this one."""
    staleness: int
    """How many updates the table has had since the pushing worker last pulled it."""


class Optimizer(Protocol):
    """What a class of your own must have to be a table's ``optimizer``."""

    @property
    def slots(self) -> int:
        """How many arrays of state go with the values. They start as zeros, and are saved."""

    def update(self, values: Array, gradient: Array, state: Sequence[Array], info: Update) -> None:
        """Change ``values`` and ``state`` in place; ``gradient`` may be overwritten, not kept.

        All have one shape: a flat part of a dense table, or the pushed rows of a sparse one.
        """


def _check(name: str, value: object, below: float = math.inf) -> None:
    is_schedule = name == "lr" and callable(value)
    if not (is_schedule or (isinstance(value, Real) and 0 <= float(value) < below)):
        limit = "up" if below == math.inf else f"to below {below:g}"
        raise ConfigError(f"{name} is {value!r}. Give a number from 0 {limit}.")


def _rate(lr: Rate, info: Update) -> float:
    return float(lr(info.step) if callable(lr) else lr)


def _chunks(*arrays: Array) -> Iterator[list[Array]]:
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        yield [array[start : start + _CHUNK] for array in flat]


class Add:
    """The update of a table that has no optimizer."""

    slots = 0

    def update(self, values: Array, gradient: Array, state: Sequence[Array], info: Update) -> None:
        values += gradient


@dataclass(frozen=True)
class SGD:
    """Gradient descent, with momentum as in torch. ``lr`` may be a function of the step."""

    lr: Rate
    momentum: float = 0.0

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("momentum", self.momentum, below=1)

    @property
    def slots(self) -> int:
        """The velocity, if there is momentum."""
        return int(self.momentum > 0)

    def update(self, values: Array, gradient: Array, state: Sequence[Array], info: Update) -> None:
        """See ``Optimizer``."""
        rate = _rate(self.lr, info)
        for value, change, *velocity in _chunks(values, gradient, *state):
            if velocity:
                velocity[0] *= self.momentum
                velocity[0] += change
            value -= np.multiply(velocity[0] if velocity else change, rate, out=change)


@dataclass(frozen=True)
class Adagrad:
    """Adagrad, as in torch. ``lr`` may be a function of the step."""

    lr: Rate
    eps: float = 1e-10
    slots = 1

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("eps", self.eps)

    def update(self, values: Array, gradient: Array, state: Sequence[Array], info: Update) -> None:
        """See ``Optimizer``."""
        rate = _rate(self.lr, info)
        for value, change, squares in _chunks(values, gradient, *state):
            squares += change * change
            value -= rate * change / (np.sqrt(squares) + self.eps)


@dataclass(frozen=True)
class Adam:
    """Adam, as in torch. In a sparse table only the pushed rows move."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    slots = 2

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("eps", self.eps)
        for beta in self.betas:
            _check("a beta", beta, below=1)

    def update(self, values: Array, gradient: Array, state: Sequence[Array], info: Update) -> None:
        """See ``Optimizer``."""
        first, second = self.betas
        rate = _rate(self.lr, info) / (1 - first**info.number)
        correction = 1 - second**info.number
        for value, change, mean, squares in _chunks(values, gradient, *state):
            mean += (1 - first) * (change - mean)
            squares += (1 - second) * (change * change - squares)
            value -= rate * mean / (np.sqrt(squares / correction) + self.eps)


# These give the same result piece by piece. A user's class may not, if it clips by norm.
ELEMENTWISE = (Add, SGD, Adagrad, Adam)
