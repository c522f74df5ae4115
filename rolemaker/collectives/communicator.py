"""The frame of every collective: entering it, agreeing on it, and leaving it."""

import copy
import pickle
import struct
import threading
import time
import zlib
from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from rolemaker.collectives import tuning
from rolemaker.collectives.buffers import Array, Unusable
from rolemaker.collectives.signatures import (
    Retry,
    Signature,
    differences,
    problem_and_fix,
    retry_for,
    signature,
)
from rolemaker.collectives.transport import Route, Transport
from rolemaker.errors import ConfigError, MismatchError, PeerError, RoleMakerError, StallError
from rolemaker.health import reports
from rolemaker.health.membership import FAILURE_GRACE
from rolemaker.health.state import GroupState, Work
from rolemaker.mpi import lifecycle
from rolemaker.runtime.context import Context
from rolemaker.settings import seconds
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_FOLLOWS = 1  # as the last byte of a record


# Raised only when no round is under way, so the group is as usable as before.
_HARMLESS = (MismatchError, ConfigError, Retry, FloatingPointError, Warning)


class Communicator:
    """One member's collectives on one group: ``with rounds.call(name, timeout) as wait``."""

    transport: Transport

    def __init__(self, context: Context, channel: GroupState) -> None:
        self.context = context
        self.channel = channel
        self.size, self.rank = len(channel.members), channel.members.index(context.rank)
        self.is_open = False
        self.comm: Intracomm | None = None
        self.remembered: dict[object, Any] = {}  # what was worked out for earlier calls
        self._scratch: Array | None = None
        self._in_use = threading.Lock()
        self._wait: Work

    def time_limit(self, timeout: float | None) -> float:
        return self.context.settings.timeout if timeout is None else seconds(timeout)

    def check_usable(self, call: str, needs_everyone: bool = True) -> None:
        head = f"{self.channel.name}.{call} is refused"
        if self.context.refusal or self.channel.is_closed:
            reason = self.context.refusal or "the group is closed. Make the call before close()"
            raise RoleMakerError(f"{head}: {reason}.")
        breakdown = self.channel.breakdown
        if breakdown and (needs_everyone or isinstance(breakdown.error, StallError)):
            backoff.sleep_until(breakdown.takes_effect)
            error = copy.copy(breakdown.error)
            error.args = (f"{head}, since the group has failed: {error}",)
            raise error

    def open(self, call: str, timeout: float | None) -> None:
        """Set up the data paths and the user's communicator, unless done. A collective."""
        self.check_usable(call)
        if not self.is_open:
            with self.call(call, timeout, is_opening=True) as wait:
                self.transport = Transport(self.context, self.channel, wait)
                self.is_open = True
                self.make_comm()

    def make_comm(self) -> None:
        """MPI spins here with no deadline, so the members must just have passed a round."""
        if self.comm is None:
            tag = zlib.crc32(self.channel.key.encode()) & 0x7FFF
            self.comm = self.context.new_comm(self.channel.members, tag)

    def close(self) -> None:
        """Free the shared memory and the communicator. Waits for nobody."""
        self.channel.is_closed = True
        if self.comm and lifecycle.is_running():
            self.comm.Free()
        if self.is_open:
            self.is_open = False
            self.transport.close()
            self.remembered.clear()
            self._wait.arrived = None  # which would keep the shared memory mapped
            del self.transport

    def scratch(self, size: int, dtype: np.dtype) -> Array:
        """A view of one private bucket, which holds nothing from one call to the next."""
        if self._scratch is None:
            self._scratch = np.empty(tuning.BUCKET_BYTES, np.uint8)
        return self._scratch[: size * dtype.itemsize].view(dtype)

    def remember(self, key: object, value: Any) -> None:
        if len(self.remembered) >= tuning.REMEMBERED_CALLS:
            self.remembered.clear()
        self.remembered[key] = value

    def call(self, call: str, timeout: float | None, is_opening: bool = False) -> "Communicator":
        context, channel = self.context, self.channel
        try:
            limit = context.settings.timeout if timeout is None else seconds(timeout)
        except ConfigError as error:  # raised here alone, it would put this member a call behind
            self.reject(call, None, error)
        started = time.monotonic()
        if not (self.is_open or is_opening) or context.refusal or channel.breakdown:
            self.open(call, limit)
        if not self._in_use.acquire(False):
            raise RoleMakerError(
                f"{channel.name}.{call} was called while another thread is in a collective on that "
                "group. Give each thread its own group, with split()."
            )
        channel.entered = number = channel.entered + 1
        self._wait = Work(channel, call, limit, number, started)
        return self

    def __enter__(self) -> Work:
        return self._wait

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:
            if error is None or isinstance(error, _HARMLESS):
                self.channel.finished = self._wait.number
            elif isinstance(error, StallError | PeerError):
                self.context.peers.abandon(self._wait, copy.copy(error))
            else:
                report = reports.interrupted(
                    self.context.roster, self._wait, self.context.rank, error
                )
                self.context.peers.abandon(self._wait, report, FAILURE_GRACE)
        finally:
            self._in_use.release()

    def agree(self, wait: Work, signature: Signature) -> None:
        """The arrival round, with no payload."""
        transport = self.transport
        if not (
            transport.host.sign(wait, signature.digest)
            if transport.is_on_one_host
            else transport.arrive(wait, signature.digest, b"")
        ):
            self.disagree(wait, signature)

    def gather_pickles(
        self, wait: Work, signature: Signature, data: bytes, flag: bytes = b"\0"
    ) -> list[bytes]:
        """Agree, and get every member's pickle, however long. Its ``flag`` trails a short one."""
        is_inline = len(data) < self.transport.slot_bytes
        note = data + flag if is_inline else struct.pack("<qB", len(data), _FOLLOWS)
        records = self.transport.arrive(wait, signature.digest, note)
        if records is None:
            self.disagree(wait, signature)
        routes = []
        for source, record in enumerate(records):
            if record[-1] == _FOLLOWS:
                length = int.from_bytes(record[:-1], "little")
                room = data if source == self.rank else bytearray(length)
                records[source] = room  # type: ignore[assignment]
                routes.append(Route(source, None, length, np.frombuffer(room, np.uint8)))
        if routes:
            self.transport.move(wait, routes)
        return records

    def gather_objects(self, wait: Work, signature: Signature, item: object) -> list[Any]:
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        return list(map(pickle.loads, self.gather_pickles(wait, signature, data)))

    def reject(self, call: str, timeout: float | None, cause: Exception) -> NoReturn:
        """Take part in a call with unusable arguments, so that every member raises."""
        is_ours = isinstance(cause, Unusable | ConfigError)
        reason = str(cause) if is_ours else f"a payload that raised {cause!r}"
        fault = ConfigError if isinstance(cause, ConfigError) else MismatchError
        own = signature("rejected")._replace(call=call, parts=(reason,), fault=fault)
        try:
            with self.call(call, timeout) as wait:
                self.transport.arrive(wait, own.digest, b"")
                self.disagree(wait, own)
        except RoleMakerError as error:
            raise error from (None if is_ours else cause)

    def disagree(self, wait: Work, own: Signature) -> NoReturn:
        """Every member saw the digests differ, so every member is here."""
        everyone: list[Signature] = self.gather_objects(wait, signature("disagree"), own)
        if retry := retry_for(everyone):
            self.channel.retries += 1
            raise retry
        if own.fault is ConfigError and all(each == own for each in everyone):
            raise ConfigError(own.parts[0])
        raise self.mismatch(wait, differences(everyone), *problem_and_fix(everyone))

    def mismatch(self, wait: Work, facts: Sequence[str], problem: str, fix: str) -> MismatchError:
        """The error for ``facts``, one for each member."""
        rows = self.context.roster.table(dict(zip(self.channel.members, facts, strict=True)))
        return MismatchError(f"{self.channel.name}: {problem} {wait.position}\n{rows}\n{fix}")
