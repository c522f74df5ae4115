"""What a server does with a push."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple, Protocol

import numpy as np

from rolemaker.collectives.buffers import Array
from rolemaker.errors import ConfigError
from rolemaker.ps import rules
from rolemaker.ps.rules import Rule

Rate = float | Callable[[int], float]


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

        All have one shape, and are one server's share: a flat part of a dense table, or the pushed
        rows of a sparse one. An array that is assigned to ``state[i]`` is copied in.
        """


def _check(name: str, value: object, below: float = math.inf) -> None:
    is_schedule = name == "lr" and callable(value)
    if not (is_schedule or (isinstance(value, Real) and 0 <= float(value) < below)):
        limit = "up" if below == math.inf else f"to below {below:g}"
        raise ConfigError(f"{name} is {value!r}. Give a number from 0 {limit}.")


def _rate(lr: Rate, info: Update) -> float:
    return float(lr(info.step) if callable(lr) else lr)


class BuiltIn:
    def _rule(self, info: Update) -> Rule:
        raise NotImplementedError

    def update(self, values: Array, gradient: Array, state: Sequence[Array], info: Update) -> None:
        """See ``Optimizer``."""
        rules.run(self._rule(info), values, gradient, state)


class Add(BuiltIn):
    """The update of a table that has no optimizer."""

    slots = 0

    def _rule(self, info: Update) -> Rule:
        return rules.add, ()


@dataclass(frozen=True)
class SGD(BuiltIn):
    """Gradient descent, as in torch. ``lr`` may be a function of the step."""

    lr: Rate
    momentum: float = 0.0
    weight_decay: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("momentum", self.momentum, below=1)
        _check("weight_decay", self.weight_decay)

    @property
    def slots(self) -> int:
        """The velocity, if there is momentum."""
        return int(self.momentum > 0)

    def _rule(self, info: Update) -> Rule:
        if self.momentum:
            return rules.momentum, (_rate(self.lr, info), self.weight_decay, self.momentum)
        return rules.sgd, (_rate(self.lr, info), self.weight_decay)


@dataclass(frozen=True)
class Adagrad(BuiltIn):
    """Adagrad, as in torch. ``lr`` may be a function of the step."""

    lr: Rate
    eps: float = 1e-10
    weight_decay: float = field(default=0.0, kw_only=True)
    slots = 1

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("eps", self.eps)
        _check("weight_decay", self.weight_decay)

    def _rule(self, info: Update) -> Rule:
        return rules.adagrad, (_rate(self.lr, info), self.weight_decay, self.eps)


@dataclass(frozen=True)
class Adam(BuiltIn):
    """Adam, as in torch. In a sparse table only the pushed rows move."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = field(default=0.0, kw_only=True)
    slots = 2

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("eps", self.eps)
        _check("weight_decay", self.weight_decay)
        if np.shape(self.betas) != (2,):
            raise ConfigError(f"betas is {self.betas!r}. Give two numbers.")
        for beta in self.betas:
            _check("a beta", beta, below=1)

    def _rule(self, info: Update) -> Rule:
        (first, second), lr = self.betas, _rate(self.lr, info)
        decay, shrink = self._decay_and_shrink(lr)
        rate, correction = lr / (1 - first**info.number), 1 - second**info.number
        return rules.adam, (rate, decay, self.eps, 1 - first, 1 - second, correction, shrink)

    def _decay_and_shrink(self, lr: float) -> tuple[float, float]:
        """How much of the values is added to the gradient, and the factor for the values."""
        return self.weight_decay, 1.0


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the values directly, as in torch."""

    weight_decay: float = field(default=0.01, kw_only=True)

    def _decay_and_shrink(self, lr: float) -> tuple[float, float]:
        return 0.0, 1 - lr * self.weight_decay


@dataclass(frozen=True)
class FTRL(BuiltIn):
    """FTRL-Proximal, whose ``l1`` makes values exactly 0. ``lr`` is its paper's alpha."""

    lr: Rate
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    slots = 2

    def __post_init__(self) -> None:
        for name in ("lr", "beta", "l1", "l2"):
            _check(name, getattr(self, name))
        if not callable(self.lr):
            self._rule(Update(0, 1, 0))

    def _rule(self, info: Update) -> Rule:
        if not (alpha := _rate(self.lr, info)) > 0:
            raise ConfigError(f"FTRL divides by lr, which is {alpha}. Keep it above 0.")
        return rules.ftrl, (alpha, self.beta, self.l1, self.l2)


def rule_of(optimizer: Optimizer) -> Callable[[Update], Rule] | None:
    """A built-in optimizer's rule.

    None for a user's class, even one derived from ours, since its ``update`` may need a server's
    whole share at once.
    """
    if isinstance(optimizer, BuiltIn) and type(optimizer).__module__ == __name__:
        return optimizer._rule  # noqa: SLF001 (the class is this module's)
    return None
