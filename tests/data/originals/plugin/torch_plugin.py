"""A handler as torch documents them. Like its static one, it keeps one store for every round."""

import datetime
import os

from torch.distributed import FileStore
from torch.distributed.elastic.rendezvous import api


class FolderHandler(api.RendezvousHandler):
    def __init__(self, params):
        self._params = params
        self._folder = params.endpoint or os.environ["FOLDER"]
        self._rank = params.get_as_int("place", 0)
        self._store = FileStore(os.path.join(self._folder, "store"))
        self._store.set_timeout(datetime.timedelta(seconds=60))

    def get_backend(self):
        return "folder"

    def next_rendezvous(self):
        master = api.RendezvousStoreInfo.build(self._rank, self._store, local_addr="127.0.0.1")
        return api.RendezvousInfo(self._store, self._rank, self._params.max_nodes, master)

    def is_closed(self):
        return False

    def set_closed(self):
        pass

    def num_nodes_waiting(self):
        return 0

    def get_run_id(self):
        return self._params.run_id

    def shutdown(self):
        open(os.path.join(self._folder, f"shut down {self._rank}"), "w").close()
        return True


def get_creator():
    return FolderHandler
