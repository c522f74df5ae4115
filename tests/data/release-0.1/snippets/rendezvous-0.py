import tempfile

from rolemaker.rendezvous import RendezvousParameters, get_rendezvous_handler

with tempfile.TemporaryDirectory() as folder:
    params = RendezvousParameters("file", folder, "my-job", min_nodes=1, max_nodes=1)
    with get_rendezvous_handler(params) as handler:
        info = handler.next_rendezvous()
        info.store.set("greeting", b"hello")
        assert (info.rank, info.world_size, handler.has_changed()) == (0, 1, False)
