"""Answering ``rolemaker status``: a thread that asks every process of the job where it is."""

import contextlib
import os
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

from rolemaker._util.wording import listed, plural
from rolemaker.health import frames, survey, whereabouts
from rolemaker.health.probes import WITH_STACKS, Probe
from rolemaker.net import status_socket
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from rolemaker.runtime.context import Context

_ASKER_PATIENCE = 2.0


class StatusServer:
    def __init__(self, context: "Context") -> None:
        self._context, self._socket = context, socket.socket(socket.AF_UNIX)
        self._prober = context.stalls.prober
        job = context.connection.facts[0].token
        self._socket.bind(status_socket.Address(job, context.rank, os.getpid()).name)
        self._socket.listen()
        name = frames.OWN_THREAD_PREFIX + "status"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # which ends the thread's accept
        self._thread.join()
        self._socket.close()

    def disown(self) -> None:
        """In a forked child, which would keep the name alive with no thread to answer."""
        self._socket.close()

    def _serve(self) -> None:
        self._socket.settimeout(None)  # the program may have set a default
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            with connection, contextlib.suppress(OSError):  # the asker may give up
                connection.settimeout(_ASKER_PATIENCE)
                if status_socket.is_same_user(connection):
                    wants_stacks = status_socket.read_question(connection)
                    status_socket.send_answer(connection, self._answer(wants_stacks))

    def _answer(self, wants_stacks: bool) -> status_socket.Answer:
        context, prober = self._context, self._prober
        with context.messenger.lock:
            may_ask = not context.shutdown.has_begun
            ranks = range(context.size if may_ask else 0)
            probe = prober.ask(ranks, survey.ANSWER_TIMEOUT, WITH_STACKS if wants_stacks else None)
        backoff.wait_until(
            lambda: context.shutdown.has_begun or self._is_over(probe), messenger=context.messenger
        )
        with context.messenger.lock:
            snapshot, departures = dict(probe.answers), dict(context.membership.departures)
        others = {rank: f"has gone: {each.how}" for rank, each in departures.items()}
        if context.refusal:
            others[context.rank] = "has gone: " + ("closed the role maker" if may_ask else "ended")
        for rank in set(range(context.size)) - snapshot.keys() - others.keys():
            others[rank] = self._silence(rank) if may_ask else "not asked; try on its own host"
        text = f"{self._title()}\n{whereabouts.describe(context.roster, snapshot, others)}"
        return status_socket.Answer(text, may_ask)

    def _is_over(self, probe: Probe) -> bool:
        """As ``Prober.is_over``, but a process that has left does not answer itself."""
        with self._context.messenger.lock:
            is_only_self = self._prober.silent(probe) <= {self._context.rank}
            return is_only_self or time.monotonic() > probe.closes

    def _title(self) -> str:
        roster, age = self._context.roster, time.monotonic() - self._context.recorder.began
        hosts = list(dict.fromkeys(roster.hosts))
        roles = roster.plan.summary() if roster.plan else "still connecting"
        where = f"{plural('host', len(hosts))} {listed(hosts)}"
        return f"{os.path.basename(sys.argv[0])}: {roles} on {where}, running for {age:.0f} s"

    def _silence(self, rank: int) -> str:
        import psutil  # slow to import

        context = self._context
        pid = context.connection.facts[rank].pid
        if context.places[rank].host == context.places[context.rank].host:
            with contextlib.suppress(psutil.Error):
                status = psutil.Process(pid).status()
                if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    return f"stopped (pid {pid})"
        return f"silent (pid {pid}): stopped, cut off, or in C code that holds the GIL"
