"""The arithmetic of the built-in optimizers, in NumPy. ``csrc/optimizers.c`` gives the same bits.

Each function takes the values, the gradient, the state, and then its coefficients.
"""

from collections.abc import Callable, Sequence

import numpy as np

from rolemaker.collectives.buffers import Array

Rule = tuple[Callable[..., None], tuple[float, ...]]  # a function here, and its coefficients

_CHUNK = 1 << 18  # elements; bounds an update's temporary arrays, and keeps them in the cache


def run(rule: Rule, values: Array, gradient: Array, state: Sequence[Array]) -> None:
    function, coefficients = rule
    flat = [array.reshape(-1) for array in (values, gradient, *state)]
    for start in range(0, values.size, _CHUNK):
        function(*(array[start : start + _CHUNK] for array in flat), *map(float, coefficients))


def _decay(values: Array, gradient: Array, decay: float) -> None:
    if decay:
        gradient += decay * values


def add(values: Array, gradient: Array) -> None:
    values += gradient


def sgd(values: Array, gradient: Array, rate: float, decay: float) -> None:
    _decay(values, gradient, decay)
    values -= np.multiply(gradient, rate, out=gradient)


def momentum(
    values: Array, gradient: Array, velocity: Array, rate: float, decay: float, kept: float
) -> None:
    _decay(values, gradient, decay)
    velocity *= kept
    velocity += gradient
    values -= np.multiply(velocity, rate, out=gradient)


def adagrad(
    values: Array, gradient: Array, squares: Array, rate: float, decay: float, eps: float
) -> None:
    _decay(values, gradient, decay)
    squares += gradient * gradient
    values -= rate * gradient / (np.sqrt(squares) + eps)


def adam(values: Array, gradient: Array, mean: Array, squares: Array, *coefficients: float) -> None:
    rate, decay, eps, mean_rate, squares_rate, correction, shrink = coefficients
    _decay(values, gradient, decay)
    mean += mean_rate * (gradient - mean)
    squares += squares_rate * (gradient * gradient - squares)
    if shrink != 1:
        values *= shrink
    values -= rate * mean / (np.sqrt(squares / correction) + eps)


def ftrl(values: Array, gradient: Array, z: Array, n: Array, *coefficients: float) -> None:
    """Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013."""
    alpha, beta, l1, l2 = coefficients
    before = np.sqrt(n)
    n += gradient * gradient
    root = np.sqrt(n)
    z += gradient - (root - before) / alpha * values
    values[...] = 0
    scale = (beta + root) / alpha + l2
    np.divide(np.copysign(l1, z) - z, scale, out=values, where=~(abs(z) <= l1))  # keeps a NaN
