"""send and receive between two members of a group."""

import time
from collections import deque
from collections.abc import Collection, Hashable
from numbers import Integral
from typing import TYPE_CHECKING, Any

from rolemaker.collectives import buffers, tuning
from rolemaker.collectives.buffers import Unusable, check_rank
from rolemaker.collectives.communicator import Communicator
from rolemaker.collectives.exchange import unreadable
from rolemaker.errors import ConfigError, MismatchError, PeerError
from rolemaker.health import frames, reports
from rolemaker.health.state import Work
from rolemaker.transport import backoff

if TYPE_CHECKING:
    from mpi4py.MPI import Request


def _wait(
    rounds: Communicator,
    call: str,
    timeout: float | None,
    peers: Collection[int],
    address: Hashable,
) -> Work:
    wait = Work(rounds.channel, call, rounds.time_limit(timeout))
    wait.peers, wait.address = peers, address
    return wait


class SendRequest:
    """A message on its way, as ``Group.isend`` returns it."""

    def __init__(
        self, rounds: Communicator, dest: int, requests: "list[Request]", receipt: Hashable
    ) -> None:
        self._rounds = rounds
        self._dest = dest
        self._requests = requests
        self._receipt = receipt  # where the receiver says that it has taken a large message

    def test(self) -> bool:
        """Whether the message is out of this process's hands. Never waits."""
        if self._is_done():
            return True
        context, wait = (
            self._rounds.context,
            _wait(self._rounds, "send", 0, (self._dest,), self._receipt),
        )
        with context.mailbox.lock:
            if departures := context.peers.ruinous_departures(wait):
                raise reports.departed(context.roster, wait, departures)
        return False

    def _is_done(self) -> bool:
        mailbox = self._rounds.context.mailbox
        mailbox.pump()
        if self._receipt and mailbox.take(self._receipt, (self._dest,)):
            self._receipt = None
        return not self._receipt and all(map(mailbox.is_done, self._requests))

    def wait(self, timeout: float | None = None) -> None:
        """Wait until ``test()`` holds. After a timeout the message is still on its way."""
        if self._receipt or self._requests:
            self._rounds.check_usable("send", needs_everyone=False)
            context = self._rounds.context
            wait = _wait(self._rounds, "send", timeout, (self._dest,), self._receipt)
            if self._receipt:
                context.next_letter(wait, self._receipt, wait.peers)
            self._receipt = wait.address = None
            context.finish(wait, self._requests)
            self._requests = []


class Messages:
    """One member's messages on one group."""

    def __init__(self, rounds: Communicator) -> None:
        self._rounds = rounds
        self._members = rounds.channel.members
        self._indexes = {rank: index for index, rank in enumerate(self._members)}
        self._unwaited: deque[SendRequest] = deque()

    def _address(self, tag: object) -> Hashable:
        if not isinstance(tag, int | str | Integral):
            raise ConfigError(f"tag is {tag!r}. Give a whole number or a string.")
        return self._rounds.channel.key, "message", tag if isinstance(tag, str) else int(tag)

    def send(self, x: Any, dest: int, tag: int | str, is_waited: bool) -> SendRequest:
        rounds = self._rounds
        context, channel, mailbox = rounds.context, rounds.channel, rounds.context.mailbox
        rounds.check_usable("send", needs_everyone=False)
        peer, address = self._members[check_rank("dest", dest, rounds.size)], self._address(tag)
        try:
            spec, data = buffers.pack(x)
        except Unusable as error:
            raise MismatchError(f"{channel.name}.send was given {error}.") from None
        if departure := context.peers.left(channel).get(peer):
            backoff.sleep_until(departure.takes_effect)
            raise reports.departed(context.roster, Work(channel, "send", 0), {peer: departure})
        if data.size <= tuning.LETTER_BYTES or peer == context.rank:
            requests = mailbox.post(peer, address, (spec, data.tobytes()))
            if is_waited and requests and mailbox.backlog < tuning.PENDING_LETTERS:
                # A peer that is listening gets it now. For any other, the monitor carries on.
                until = time.monotonic() + backoff.AWAKE
                backoff.wait_until(
                    lambda: mailbox.is_done(requests[0]) or time.monotonic() > until, mailbox.pump
                )
                requests = []
            return SendRequest(rounds, peer, requests, None)
        # A copy, since a send that timed out is still delivered, and x may have changed by then.
        body, body_tag = data if spec[0] == buffers.OBJECT else data.copy(), mailbox.new_tag()
        requests = mailbox.send_body(body, peer, body_tag)
        requests += mailbox.post(peer, address, (spec, body_tag))
        request = SendRequest(rounds, peer, requests, (channel.key, "taken", body_tag))
        if not is_waited:  # nobody may ever wait for it, so collect its receipt later
            with mailbox.lock:
                while self._unwaited and self._unwaited[0]._is_done():
                    self._unwaited.popleft()
                self._unwaited.append(request)
        return request

    def receive(self, source: int | None, tag: int | str, timeout: float | None) -> tuple[Any, int]:
        """The next value from ``source`` (None: anyone), and its sender's rank in the group."""
        rounds, context = self._rounds, self._rounds.context
        call = "recv_any" if source is None else "recv"
        rounds.check_usable(call, needs_everyone=False)
        address, peers = self._address(tag), self._indexes.keys()
        senders = peers if source is None else (self._members[source],)
        shown = call if tag == 0 else f"{rounds.channel.name}.{call}(tag={tag!r:.40})"
        wait = _wait(rounds, shown, timeout, senders, address)
        is_hopeless = rounds.size == 1 and source is None and len(frames.user_threads()) == 1
        if is_hopeless and context.mailbox.find(address, senders) is None:
            raise PeerError(f"{wait.label} has nobody to hear from. Start more processes.")
        peer, (spec, content) = context.next_letter(wait, address, senders)
        context.peers.overdue.discard(peer)
        try:
            if isinstance(content, int):
                room, body_tag = buffers.allocate(spec), content
                content = room, context.mailbox.receive_body(buffers.as_bytes(room), peer, body_tag)
                context.mailbox.post(peer, (rounds.channel.key, "taken", body_tag), None)
            if not isinstance(content, bytes):
                wait.peers, wait.address = (peer,), None
                context.finish(wait, content[1])
                content = content[0]
        except BaseException:
            context.mailbox.put_back(address, peer, (spec, content))  # the next receive resumes it
            raise
        try:
            return buffers.unpack(spec, content), self._indexes[peer]
        except Exception as error:
            raise unreadable(wait, context.roster.name(peer), error) from error
