"""What servers and clients measure."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class WorkerStats:
    """One worker, as a server sees it."""

    step: int = 0
    """Its ``client.steps``."""
    lag: int = 0
    """By how many steps it is behind the furthest worker."""
    computing: float = 0.0
    """Seconds since it connected, up to its latest request, less those it waited for servers."""
    dropped: int = 0
    """Its pushes that came too late for the ``quorum``."""
    iterations: int = 0
    """How often it has ended a step since it connected. With a ``quorum``, ``step`` can jump."""


@dataclass
class TableStats:
    """One server's share of a table."""

    rows: int = 0
    """For a dense table, the number of values."""
    bytes: int = 0
    """Of values, optimizer state and index. Freed rows count, since they are kept for reuse."""
    busy: float = 0.0
    """Seconds spent on its pulls, updates and edits."""


@dataclass
class ServerStats:
    """What one server has seen. ``serve`` returns it, and ``Client.server_stats`` at any time."""

    steps: int = 0
    """The steps that were completed, restored ones included."""
    requests: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    staleness: Counter[int] = field(default_factory=Counter)
    """How many pulls were made at each number of steps ahead of the slowest worker."""
    push_staleness: Counter[int] = field(default_factory=Counter)
    """How many updates had each ``Update.staleness``."""
    waited: dict[int, float] = field(default_factory=dict)
    """By world rank, the seconds for which a client was held back while the server was not busy."""
    rows: dict[str, int] = field(default_factory=dict)
    """The rows of each sparse table on this server."""
    workers: dict[int, WorkerStats] = field(default_factory=dict)
    """By world rank."""
    tables: dict[str, TableStats] = field(default_factory=dict)
    busy: float = 0.0
    """Seconds spent on all tables, and on writing checkpoints."""
    dropped: int = 0
    """The pushes of all workers that came too late for the ``quorum``."""


@dataclass
class ClientStats:
    """What one client did. The lists are by server."""

    waited: float = 0.0
    """Seconds spent waiting for servers."""
    requests: list[int] = field(default_factory=list)
    bytes_sent: list[int] = field(default_factory=list)
    bytes_received: list[int] = field(default_factory=list)
