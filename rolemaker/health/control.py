"""Control messages: small pickled objects, handled as they come."""

import pickle
from collections.abc import Callable, Iterable

from rolemaker.transport.message import CONTROL
from rolemaker.transport.messenger import Messenger

MEMBERSHIP, SHUTDOWN, PROBES, STALLS, AGREEMENT, LOSSES, STOPS, PROFILES = range(8)


class Topic:
    """``handle`` gets the sender and the object. It runs under the messenger's lock, on any thread,
    and must bear being run twice."""

    def __init__(
        self, messenger: Messenger, tag: int, handle: Callable[[int, object], None]
    ) -> None:
        self._messenger, self._address = messenger, (CONTROL, tag)
        messenger.subscribe(self._address, lambda got: handle(got.source, pickle.loads(got.header)))

    def tell(self, ranks: Iterable[int], news: object) -> None:
        header = pickle.dumps(news, pickle.HIGHEST_PROTOCOL)
        for rank in list(ranks):
            self._messenger.post(rank, self._address, header)
