"""A parameter server: servers call ``serve``, and workers ``connect``."""

from rolemaker.ps.client import Client, Pending
from rolemaker.ps.connecting import connect
from rolemaker.ps.optimizers import FTRL, SGD, Adagrad, Adam, AdamW, Optimizer, Update
from rolemaker.ps.saved import Checkpoint, SavedTable, load
from rolemaker.ps.server import serve
from rolemaker.ps.stats import ClientStats, ServerStats, TableStats, WorkerStats
from rolemaker.ps.tables import Dense, Normal, Sparse, Uniform

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Checkpoint",
    "Client",
    "ClientStats",
    "Dense",
    "Normal",
    "Optimizer",
    "Pending",
    "SavedTable",
    "ServerStats",
    "Sparse",
    "TableStats",
    "Uniform",
    "Update",
    "WorkerStats",
    "connect",
    "load",
    "serve",
]
