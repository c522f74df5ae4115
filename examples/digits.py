"""scikit-learn's bundled digits, and softmax regression on them. The other examples import this."""

import numpy as np

SHAPE = (65, 10)  # 8 x 8 pixels and a bias, by class


def load() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Training pixels and labels, then held-out ones. Pixels run from 0 to 1."""
    from sklearn.datasets import load_digits  # slow to import, and servers need no data

    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    pixels = np.c_[pixels / 16, np.ones(len(labels))].astype(np.float32)[order]
    labels = labels[order]
    return pixels[360:], labels[360:], pixels[:360], labels[:360]


def batch(step: int, size: int = 128) -> np.ndarray:
    """The training rows of a step, the same on every worker."""
    return np.random.default_rng(step).integers(0, 1437, size)


def probabilities(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def errors(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The gradient of the mean loss with respect to the scores."""
    return (probabilities(scores) - np.eye(10, dtype=np.float32)[labels]) / len(labels)


def loss(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(probabilities(scores)[np.arange(len(labels)), labels]).mean())


def report(scores: np.ndarray, labels: np.ndarray) -> None:
    print(f"held-out accuracy {(scores.argmax(axis=1) == labels).mean():.1%}")
