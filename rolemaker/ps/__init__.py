"""A parameter server: servers call ``serve``, and workers ``connect``."""

from rolemaker.ps.client import Client, ClientStats, Pending, connect
from rolemaker.ps.engine import ServerStats
from rolemaker.ps.optimizers import SGD, Adagrad, Adam, Optimizer, Update
from rolemaker.ps.server import serve
from rolemaker.ps.tables import Dense, Normal, Sparse, Uniform

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Client",
    "ClientStats",
    "Dense",
    "Normal",
    "Optimizer",
    "Pending",
    "ServerStats",
    "Sparse",
    "Uniform",
    "Update",
    "connect",
    "serve",
]
