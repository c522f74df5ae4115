"""Making a client, and checking that it and its servers agree."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal

from rolemaker._util.wording import table
from rolemaker.errors import ConfigError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.makers.maker import GroupSpec
from rolemaker.ps.client import Client
from rolemaker.ps.connection import Remote
from rolemaker.ps.dispatch import Dispatcher
from rolemaker.ps.engine import Engine
from rolemaker.ps.local import Local
from rolemaker.ps.session import Session
from rolemaker.ps.start import Options, start
from rolemaker.ps.stop_signal import outlasting_the_save
from rolemaker.ps.tables import Dense, Sparse, Table, spec_of


def connect(
    job: RoleMakerBase,
    tables: Mapping[str, Dense | Sparse] | None = None,
    readonly: bool = False,
    *,
    group: GroupSpec = "all",
    timeout: float | None = None,
    staleness: int | EllipsisType | None = ...,
    combine: Literal["sum", "mean"] | None = None,
    restore: str | os.PathLike[str] | None = None,
    warm_start: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    quorum: int | None = None,
) -> Client:
    """Connect to the servers of ``group``. A ``readonly`` client only pulls, and counts in no step.

    A process that is alone keeps ``tables`` itself, with the last five arguments as for ``serve``.
    Where there are servers, whichever of these are given must agree with theirs.
    """
    session = Session(job, group, "connect")
    if job.is_server():
        raise ConfigError(f"server {job.role_rank} called connect. Servers call serve.")
    session.peers.time_limit(timeout)
    optional = {"combine": combine, "restore": restore, "warm_start": warm_start, "quorum": quorum}
    given: dict[str, Any] = {} if staleness is ... else {"staleness": staleness}
    given |= {name: each for name, each in optional.items() if each is not None}
    options = Options(**given)
    connection: Remote | Local
    if session.servers:
        session.connect()
        connection = Remote(session)
    elif tables is None or len(session.clients) > 1:
        raise ConfigError(
            f"There is no server among {job.plan.summary()}. Use a layout such as "
            "'server:1,worker:*', or, in a process that runs alone, pass tables to connect."
        )
    else:
        begun = start(tables, options, (0, 1), lambda item: [item])
        connection = Local(Engine(begun, options._replace(quorum=None), [job.rank]), session)
    dispatcher = Dispatcher(connection, bool(readonly), session)
    try:
        with contextlib.ExitStack() as until_mapped:
            hello = {"readonly": bool(readonly), "arena": connection.offer_arena(until_mapped)}
            answers = dispatcher.ask("connect", timeout, ("hello", hello)).answers()
    except BaseException:
        session.disconnect()
        raise
    connection.maps_arena = [answer.pop("maps_arena", False) for answer in answers]
    folders = [answer.pop("folder") for answer in answers]  # may differ, if the data is equal
    client = Client(dispatcher, answers[0])
    own = {name: options.summary()[name] for name in given}
    if refusal := _disagreement(answers, folders) or _difference(answers[0], own, tables or {}):
        client.close()
        raise ConfigError(refusal)
    if answers[0]["options"]["save_on_stop"]:
        session.until_disconnected.enter_context(outlasting_the_save(session))
    return client


def _disagreement(answers: list[dict[str, Any]], folders: list[Path | None]) -> str | None:
    """How the servers' answers to a client's hello differ, if they do."""
    odd = next((at for at, answer in enumerate(answers) if answer != answers[0]), None)
    if odd is None:
        return None
    if answers[0]["restored"] != answers[odd]["restored"]:
        rows = table(
            (f"server {at}", answers[at]["restored"], str(folders[at] or "")) for at in (0, odd)
        )
        return (
            f"Servers 0 and {odd} disagree, since they restored different checkpoints:\n{rows}\n"
            "Give every server the same folder, on a file system that all share."
        )
    return (
        f"Servers 0 and {odd} disagree:\n  {answers[0]}\n  {answers[odd]}\n"
        "Pass the same tables and options to serve on every server."
    )


def _difference(
    answer: Mapping[str, Any], options: Mapping[str, Any], tables: Mapping[str, Table]
) -> str | None:
    """A script that was tried alone must not quietly train in another way on servers."""
    odd = [name for name, value in options.items() if value != answer["options"][name]]
    odd += [
        f"the table {name!r}"
        for name, each in tables.items()
        if not isinstance(each, Table) or (spec_of(each), each.wire) != answer["tables"].get(name)
    ]
    return f"connect and serve differ in {', '.join(odd)}. Pass the same to both." if odd else None
