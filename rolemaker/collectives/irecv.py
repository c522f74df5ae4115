"""irecv: receives that take their messages in the order in which they were posted."""

import contextlib
import weakref
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from rolemaker.collectives.point_to_point import PointToPoint, Work, warn
from rolemaker.collectives.requests import Request, Waiter
from rolemaker.errors import MismatchError, RoleMakerError
from rolemaker.transport.message import EAGER_BYTES, Address, Message

if TYPE_CHECKING:
    from rolemaker.collectives.recv import Inbox, Receiver

_Key = tuple[Address, int]  # with a source


class _Slot:
    """A posted receive, apart from the user's request, so that dropping that can be noticed."""

    def __init__(self, inbox: "Inbox") -> None:
        (source,) = inbox.senders
        self.key = inbox.address, source
        self.taken: list[Message] = []
        self.is_withdrawn = False
        self.is_being_read = False  # so it keeps its message


class Posted:
    """One group's posted receives. The messenger's lock guards them."""

    def __init__(self, receiver: "Receiver", peers: PointToPoint) -> None:
        self.withdrawn: list[_Slot] = []
        self._unread: dict[_Key, dict[_Slot, None]] = {}  # in the order of posting
        self._open: dict[_Key, deque[_Slot]] = {}  # those of them that have no message
        self._receiver, self._peers, self._messenger = receiver, peers, peers.messenger

    def post(self, slot: _Slot) -> None:
        with self._messenger.lock:
            self.tidy()
            self._unread.setdefault(slot.key, {})[slot] = None
            self._open.setdefault(slot.key, deque()).append(slot)
            self._messenger.expected[slot.key] = self.match
            self.match(*slot.key)

    def match(self, address: Address, source: int) -> None:
        """Hand the messages that have come to the slots, and ask for their payloads."""
        with self._messenger.lock:
            slots = self._open.get((address, source), deque())
            while slots:
                slot = slots[0]
                if not slot.is_withdrawn:
                    if not (slot.taken or self._messenger.take(address, (source,), slot.taken)):
                        return
                    with contextlib.suppress(MemoryError):  # wait() tries again, and raises it
                        self._receiver.fetch(slot.taken[0])
                slots.popleft()
            self._messenger.expected.pop((address, source), None)
            self._open.pop((address, source), None)

    def claim(self, slot: _Slot) -> bool:
        """If the slot has a message, it keeps that one from now on."""
        with self._messenger.lock:
            self.tidy()
            slot.is_being_read = bool(slot.taken)
            return slot.is_being_read

    def forget(self, slot: _Slot) -> None:
        with self._messenger.lock:
            self._unread.get(slot.key, {}).pop(slot, None)
            if not self._unread.get(slot.key):
                self._unread.pop(slot.key, None)

    def withdraw(self, slot: _Slot) -> None:
        """Takes no lock, since the garbage collector may call it at any point."""
        slot.is_withdrawn = True
        self.withdrawn.append(slot)
        self._messenger.chores.append(self.tidy)  # a receive may already wait for its message

    def tidy(self) -> None:
        """Deal the messages as if the withdrawn receives had never been posted."""
        with self._messenger.lock:
            while self.withdrawn:
                slots = self.withdrawn[:]
                if not self._peers.is_closed():
                    for key in {slot.key for slot in slots if slot.taken}:
                        self._deal_again(key)
                for slot in slots:
                    self.forget(slot)
                    self.match(*slot.key)
                del self.withdrawn[: len(slots)]

    def _deal_again(self, key: _Key) -> None:
        unread = self._unread.get(key, {})
        slots = deque(each for each in unread if each.is_withdrawn or not each.is_being_read)
        self._open[key], self._messenger.expected[key] = slots, self.match
        for slot in reversed(slots):
            self._messenger.put_back(key[0], slot.taken)


class Receipt(Request[Any]):
    """The data goes to memory of its own, and only ``wait`` and ``test`` write to ``out``."""

    _slot: _Slot | None = None  # until the message is received
    _warning: "weakref.finalize[Any, Receipt] | None" = None

    def __init__(self, receiver: "Receiver", peers: PointToPoint, inbox: "Inbox", out: Any) -> None:
        self._receiver, self._peers, self._inbox, self._out = receiver, peers, inbox, out
        self._value: Any = None
        self._error: MismatchError | None = None
        target = receiver.target(inbox.label, out)[0]
        peers.follow(inbox.senders)
        self._slot = _Slot(inbox)
        try:
            receiver.posted.post(self._slot)
            if target is None or target.nbytes > EAGER_BYTES:  # a small message needs no answer
                peers.wake_monitor()
        except BaseException:
            self._withdraw()  # now, since the traceback keeps this object alive
            raise

    def test(self) -> bool:
        """As in MPI, ``out`` may be read once this has returned True."""
        if not self._is_here():
            self._peers.messenger.progress()
        is_here = self._is_here()
        if not (is_here or self._peers.is_hopeless(*self._awaited())):
            return False
        if self._out is not None and self._slot:
            if is_here:
                with contextlib.suppress(RoleMakerError):  # wait() raises it
                    self._receive(self._slot, self._work(None))
            if (self._slot or self._error) and not self._warning:
                failed = f"{self._work(0).label} failed, and nobody waited for its request"
                self._warning = weakref.finalize(self, warn, f"{failed}. Its out was not filled.")
        return True

    def _has_message(self) -> bool:
        slot, posted = self._slot, self._receiver.posted
        if slot and (posted.withdrawn or not slot.taken):
            posted.tidy()
            posted.match(*slot.key)  # an interrupt may have cut the last matching short
        return slot is None or bool(slot.taken)

    def _is_here(self) -> bool:
        return self._has_message() and not self._is_moving()

    def _is_moving(self) -> bool:
        taken = self._slot.taken if self._slot else []
        return any(each.payload and not each.payload.is_done for each in taken)

    def _awaited(self) -> tuple[Collection[int], bool]:
        return self._inbox.senders, self._is_moving()

    def _work(self, timeout: float | None, started: float = 0.0) -> Work:
        return self._peers.work(self._inbox.label, timeout, started=started)

    def _watch(self, waiter: Waiter) -> None:
        self._peers.watch(waiter, self, self._work, self._is_here, *self._awaited())

    def _record_wait(self, began: float) -> None:
        self._peers.record_wait_any(next(iter(self._inbox.senders)), began)

    def _finish(self, timeout: float | None, started: float) -> Any:
        if self._warning:
            self._warning.detach()
        if self._slot:
            self._receive(self._slot, self._work(timeout, started))
        if self._error:
            raise self._error
        return self._value

    def _receive(self, slot: _Slot, work: Work) -> None:
        receiver, began, nbytes = self._receiver, self._peers.begin(), 0
        if not self._is_here():
            self._peers.check_usable("recv")
        try:
            while not receiver.posted.claim(slot):
                self._peers.wait(work, self._has_message, self._inbox.senders)
            receiver.fetch(slot.taken[0])
            nbytes = receiver.nbytes(slot.taken[0])
            target = receiver.target(self._inbox.label, self._out)
            self._value = receiver.read(slot.taken, lambda: work, self._out, *target)
        except MismatchError as error:
            self._error, self._slot = error, None
            receiver.posted.withdraw(slot)
        except BaseException as error:
            slot.is_being_read = False
            if not slot.taken:
                receiver.explain_other_tags(error, self._inbox)
            raise
        else:
            self._slot = None
            receiver.posted.forget(slot)
        finally:
            self._peers.record(self._peers.kinds["irecv", slot.key[1]], began, nbytes)

    def _withdraw(self) -> None:
        if self._slot:
            self._receiver.posted.withdraw(self._slot)

    __del__ = _withdraw
