"""Agreeing that no message is in flight any more, so that the communicator can be freed.

A process says goodbye to every peer that it has sent to, and each peer answers. From then on the
process sends only replies, to peers that have yet to say goodbye. Once it has all its answers, and
its children in a tree have theirs, it tells its parent. The root then announces the end down the
tree.

In a world that rolemaker formed nobody waits for the tree: a process exits once it has its answers.
"""

from typing import NamedTuple

from rolemaker.health import control, overlay
from rolemaker.health.membership import Membership, PeerState
from rolemaker.transport.messenger import Messenger

_ANSWER, _SUBTREE_IS_DONE, _ALL_ARE_DONE = "answer", "subtree is done", "all are done"


class _Goodbye(NamedTuple):
    is_exiting: bool


class Shutdown:
    def __init__(self, messenger: Messenger, membership: Membership, may_exit_early: bool) -> None:
        self.has_begun = False
        self.exited: set[int] = set()  # peers that said goodbye because they are exiting
        self._messenger, self._membership = messenger, membership
        self._may_exit_early = may_exit_early
        self._topic = control.Topic(messenger, control.SHUTDOWN, self._handle)
        self._children = overlay.children(messenger.rank, messenger.size)
        self._unanswered: set[int] = set()
        self._busy_children = set() if may_exit_early else set(self._children)
        self._has_reported = self._is_agreed = False

    def begin(self, is_exiting: bool) -> None:
        """Say goodbye. After this, the process can no longer report a failure."""
        membership = self._membership
        with self._messenger.lock:
            if not self.has_begun:
                ranks = (membership.neighbours | self._messenger.contacts()) - self._gone()
                self._topic.tell(ranks, _Goodbye(is_exiting))
                self._unanswered, self.has_begun = ranks, True
                self._report()

    def note_exit(self, rank: int) -> None:
        """Stop waiting for an answer from ``rank``, which has exited."""
        with self._messenger.lock:
            self._unanswered.discard(rank)
            self._report()

    def is_complete(self) -> bool:
        return self._is_agreed and self._messenger.is_idle()

    def _gone(self) -> set[int]:
        gone = self._membership.ranks_in(PeerState.DEAD)
        if self._may_exit_early:
            gone |= self._membership.ranks_in(PeerState.FINALIZED)
        return gone

    def _handle(self, source: int, news: object) -> None:
        if isinstance(news, _Goodbye):
            if news.is_exiting:
                self.exited.add(source)
            self._topic.tell([source], _ANSWER)
            self._membership.note_finalized(source)
            if self._may_exit_early and source != self._messenger.rank:
                self._messenger.stop_sending_to(source)
        elif news == _ANSWER:
            self._unanswered.discard(source)
        elif news == _SUBTREE_IS_DONE:
            self._busy_children.discard(source)
        else:
            self._agree()
        self._report()

    def _report(self) -> None:
        if self.has_begun and not (self._unanswered or self._busy_children or self._has_reported):
            if self._may_exit_early or self._messenger.rank == 0:
                self._agree()
            else:
                self._topic.tell([overlay.parent(self._messenger.rank)], _SUBTREE_IS_DONE)
            self._has_reported = True

    def _agree(self) -> None:
        if not (self._is_agreed or self._may_exit_early):
            self._topic.tell(self._children, _ALL_ARE_DONE)
        self._is_agreed = True
