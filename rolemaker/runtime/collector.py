"""Gathering every process's record as the job ends, and writing the table and the trace.

At an orderly end the first process that is no server does it, once the others have left. They
stay until it is done. At a failure, the process that is about to abort the job does it.
"""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rolemaker.errors import ConfigError
from rolemaker.health import control
from rolemaker.health.membership import PeerState
from rolemaker.profiling import clocks, rescue
from rolemaker.profiling.output import Output
from rolemaker.profiling.record import Record, Unfinished
from rolemaker.roles.plan import Role
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from rolemaker.runtime.context import Context

_REQUEST, _DONE, _NOTED = "request", "done", "noted"
_PATIENCE = 1.5  # seconds with no record arriving, after which the silent are left out
_TIME_TO_HEAR = 0.25  # of others that fail at the same moment
_SERVER_GRACE = 3.0  # some platforms stop the servers only once the workers have exited
_TIME_TO_WRITE = 60.0  # that a failing process gives another

_paths_used: list[str] = []  # by this process's role makers


class Collector:
    def __init__(self, context: "Context", gather: Callable[[Any], list[Any]]) -> None:
        """A collective. ``gather`` is an all-gather over the job."""
        assert context.roster.plan
        self.is_done = False
        self._context, self._messenger = context, context.messenger
        self._topic = control.Topic(context.messenger, control.PROFILES, self._handle)
        self._records: dict[int, Record] = {}
        self._writers: set[int] = set()  # those that have asked for records
        self._noted: set[int] = set()  # those that know that it is done
        self._heard_at, self._workers_left_at = 0.0, math.inf
        self._servers = set(context.roster.plan.ranks(Role.SERVER))
        self._rescuer: rescue.Rescuer | None = None
        self._prepare(gather)

    def _prepare(self, gather: Callable[[Any], list[Any]]) -> None:
        """Check the trace's path, compare the clocks, and start this host's rescuer."""
        context, trace = self._context, self._context.profile.trace
        first_ranks: dict[object, int] = {}  # by host
        hosts = [first_ranks.setdefault(at.host, rank) for rank, at in enumerate(context.places)]
        times = []
        for _ in range(clocks.ROUNDS if trace and len(first_ranks) > 1 else 0):
            entered = time.monotonic()
            gather(None)
            times.append((entered, time.monotonic()))
        path = _claim(trace, context.world_ranks) if trace and context.rank == 0 else None
        paths, sources, by_rank = zip(
            *gather((path, rescue.offer(context.recorder), times)), strict=True
        )
        if isinstance(paths[0], ConfigError):
            raise paths[0]
        rounds = [dict(enumerate(each)) for each in zip(*by_rank, strict=True)]
        job_clocks = clocks.measure(rounds, hosts)
        self._output = Output(context.roster, hosts, job_clocks, paths[0], context.profile.stats)
        if hosts[context.rank] == context.rank:
            local = {rank: each for rank, each in enumerate(sources) if hosts[rank] == context.rank}
            self._rescuer = rescue.Rescuer(self._output, local)

    def _handle(self, source: int, news: object) -> None:
        if news == _REQUEST:
            self._writers.add(source)
            self._topic.tell([source], self._held())
        elif news == _DONE:
            self._finish()
            self._topic.tell([source], _NOTED)
        elif news == _NOTED:
            self._noted.add(source)
        elif isinstance(news, dict):
            self._records |= news
            self._heard_at = time.monotonic()

    def _held(self) -> dict[int, Record]:
        """This process's record, and those that were left with it."""
        waits = []
        for work, thread in self._context.waits().items():
            group = "ps" if work.label.startswith("ps.") else work.group.name
            waits.append(
                Unfinished(group, work.label.removeprefix(f"{group}."), work.started, thread)
            )
        return self._records | {self._context.rank: self._context.recorder.record(waits)}

    def _finish(self) -> None:
        self.is_done = True
        if self._rescuer:
            self._rescuer.dismiss()

    def _gone(self) -> set[int]:
        membership = self._context.membership
        return membership.ranks_in(PeerState.DEAD) | membership.ranks_in(PeerState.FINALIZED)

    def _first(self, ranks: set[int]) -> int:
        return min(ranks - self._servers or ranks)

    def advance(self) -> bool:
        """Once this process has left: write, if that falls to this process and it is time.

        True once any process has written.
        """
        context, everyone = self._context, set(range(self._context.size))
        self._messenger.progress()
        if not self.is_done and self._first(everyone - self._gone()) == context.rank:
            with self._messenger.lock:
                context.membership.follow(context.membership.group("profile"), everyone)
                running = context.membership.others_at_work()
            if running <= self._servers and context.connection.may_exit_early:
                self._workers_left_at = min(self._workers_left_at, time.monotonic())
            if not running or time.monotonic() > self._workers_left_at + _SERVER_GRACE:
                self.write()
        return self.is_done

    def hand_over(self) -> None:
        """This process has failed and said so, and the job goes on without it."""
        context, began = self._context, time.monotonic()
        self._wait(lambda: self.is_done or time.monotonic() > began + _TIME_TO_HEAR)
        present = set(range(context.size)) - self._gone()
        if self.is_done:
            return
        if survivors := present - {context.rank} - context.membership.failed.keys():
            self._topic.tell([self._first(survivors)], self._held())
            return
        if self._first(present) != context.rank:  # all have failed, and that one will ask
            self._wait(lambda: bool(self._writers) or time.monotonic() > began + _PATIENCE)
        self.write()

    def await_other_writer(self) -> bool:
        """If another process is collecting, let it finish. False if none is."""
        until = time.monotonic() + _TIME_TO_WRITE

        def is_writing() -> bool:
            return not self.is_done and bool(self._writers - self._gone())

        if was_writing := is_writing():
            self._wait(lambda: not is_writing() or time.monotonic() > until)
        return was_writing

    def write(self) -> None:
        """Now, unless another process does."""
        context = self._context
        self.await_other_writer()
        if self.is_done:
            return
        others = set(range(context.size)) - self._gone() - {context.rank}
        self._heard_at = time.monotonic()
        self._topic.tell(others, _REQUEST)
        self._wait(
            lambda: (
                others - self._gone() <= self._records.keys()
                or time.monotonic() > max(self._heard_at, self._messenger.awake_until) + _PATIENCE
            )
        )
        if min(self._writers, default=context.rank) < context.rank:  # both asked at once
            self.await_other_writer()
        if not self.is_done:
            self._output.publish(dict(sorted(self._held().items())))
            self._topic.tell(others - self._gone(), _DONE)
            self._finish()
            # Or the job might be aborted before a host's first rank has dismissed its rescuer.
            awaited, until = others & set(self._output.hosts), time.monotonic() + 2 * _TIME_TO_HEAR
            self._wait(lambda: awaited - self._gone() <= self._noted or time.monotonic() > until)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        backoff.wait_until(is_over, messenger=self._messenger)


def _claim(name: str, world_ranks: Sequence[int]) -> Path | ConfigError:
    """The trace's path, numbered if another role maker of this job may have the same."""
    path, earlier, first = Path(name), _paths_used.count(name), min(world_ranks)
    _paths_used.append(name)
    marks = (f".rank{first}" if first else "") + (f".{earlier + 1}" if earlier else "")
    path = path.parent / f"{path.stem}{marks}{path.suffix}"
    try:
        if path.exists() and not path.is_file():
            raise IsADirectoryError(0, "it is not a plain file")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".part")
        draft.touch()
        draft.unlink()
    except OSError as error:
        return ConfigError(
            f"The trace cannot be written to {path}: {error.strerror}. Give trace= (or "
            "ROLEMAKER_TRACE) the name of a file in a folder that you may write to."
        )
    return path
