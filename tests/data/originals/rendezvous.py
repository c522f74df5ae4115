"""The registry, the parameters, and the built-in handlers. Takes two free ports."""

import datetime
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from report import case
from torch.distributed.elastic.rendezvous import api, registry

REGISTRY = api.rendezvous_handler_registry


def params(backend="own", least=1, most=1, endpoint="", **options):
    return api.RendezvousParameters(backend, endpoint, "job", least, most, "127.0.0.1", **options)


class Own(api.RendezvousHandler):
    def __init__(self, params):
        self.params = params

    def get_backend(self):
        return "own"

    def next_rendezvous(self):
        return api.RendezvousInfo("store", 1, 2, api.RendezvousStoreInfo("a", 7))

    def is_closed(self):
        return False

    def set_closed(self):
        pass

    def num_nodes_waiting(self):
        return 3

    def get_run_id(self):
        return self.params.run_id

    def shutdown(self):
        return True


def facts(handler):
    return [handler.get_backend(), handler.get_run_id(), handler.is_closed()]


def own(make):
    handler = make(params())
    info = handler.next_rendezvous()
    place = [info.store, info.rank, info.world_size, vars(info.bootstrap_store_info)]
    return [type(handler).__name__, facts(handler), handler.use_agent_store, place]


def kind_of_error(call):
    try:
        call()
    except api.RendezvousError as error:
        return type(error).__name__
    return None


def use_store(info):
    store = info.store
    store.set(f"from {info.rank}", f"hello {info.rank}")
    store.add("count", 2)
    store.set(f"counted {info.rank}", b"")
    store.wait(["counted 0", "counted 1"], datetime.timedelta(seconds=60))
    key = f"own {info.rank}"
    return [
        [info.rank, info.world_size, info.bootstrap_store_info.master_addr],
        [store.get(f"from {1 - info.rank}"), store.get("count"), store.check(["absent"])],
        [store.compare_set(key, *pair) for pair in [("a", "b"), ("", "c"), ("a", "d"), ("c", "e")]],
        [store.append(key, "f"), store.multi_get([key, "from 0"])],
        [store.delete_key(key), store.delete_key(key), store.check([key])],
    ]


def static():
    def member(rank):
        endpoint = f"127.0.0.1:{sys.argv[1]}"
        handler = REGISTRY.create_handler(params("static", 2, 2, endpoint, rank=rank, timeout=60))
        return handler, use_store(handler.next_rendezvous())

    handlers, results = zip(*pool.map(member, range(2)), strict=True)
    handlers[1].set_closed()
    results += (facts(handlers[1]), handlers[1].num_nodes_waiting())
    return results, [handler.shutdown() for handler in handlers[::-1]]


def dynamic():
    def handler(**options):
        options |= {"last_call_timeout": 1, "store_type": "tcp", "use_libuv": "0"}
        endpoint = f"127.0.0.1:{sys.argv[2]}"
        return registry.get_rendezvous_handler(params("c10d", 1, 2, endpoint, **options))

    first = handler(is_host="y")
    results = [first.next_rendezvous().world_size, facts(first), first.num_nodes_waiting()]
    second = handler(is_host="n")
    newcomer = pool.submit(lambda: use_store(second.next_rendezvous()))
    while not (waiting := first.num_nodes_waiting()):
        time.sleep(0.05)
    results += [waiting, sorted([use_store(first.next_rendezvous()), newcomer.result()])]
    results += [first.num_nodes_waiting(), second.shutdown()]
    time.sleep(1.1)  # torch keeps what it has read for a second
    return [*results, first.is_closed(), kind_of_error(first.next_rendezvous), first.shutdown()]


def lonely():
    handler = REGISTRY.create_handler(params("c10d", 2, 2, "127.0.0.1:0", join_timeout=1))
    return kind_of_error(handler.next_rendezvous), handler.shutdown()


pool = ThreadPoolExecutor(2)
for sizes in [(0, 1), (-1, 1), (2, 1)]:
    case(f"sizes {sizes}", lambda sizes=sizes: params("own", *sizes))
for backend in ("", None):
    case(f"backend {backend!r}", lambda backend=backend: params(backend))
NAMES = ("backend", "endpoint", "run_id", "min_nodes", "max_nodes", "local_addr", "config")
case("fields", lambda: [getattr(params(a="1"), name) for name in NAMES])
case("get", lambda: [params(a="1", rank=0).get(key, 5) for key in ("a", "b", "rank")])
for value in [None, True, 0, 1, 2, 1.5, "7", " 7", "-7", "1.5", "", "a", *"tyfnTN", "Yes", "false"]:
    case(f"bool {value!r}", lambda value=value: params(a=value).get_as_bool("a"))
    case(f"int {value!r}", lambda value=value: params(a=value).get_as_int("a"))
case("defaults", lambda: [params().get_as_bool("a", True), params().get_as_int("a", 4)])
case("unknown", lambda: REGISTRY.create_handler(params()))
case("register", lambda: [REGISTRY.register(backend="own", creator=Own) for _ in range(2)])
case("register another", lambda: REGISTRY.register("own", lambda params: None))
case("register no name", lambda: REGISTRY.register("", Own))
case("create", lambda: own(REGISTRY.create_handler))
case("create by function", lambda: own(registry.get_rendezvous_handler))
case(
    "mismatch", lambda: REGISTRY.register("other", Own) or REGISTRY.create_handler(params("other"))
)
case("new registry", lambda: api.RendezvousHandlerRegistry().create_handler(params("c10d")))
case("plugin", lambda: facts(REGISTRY.create_handler(params("folder", endpoint="."))))
for option in ({"read_timeout": 0}, {"store_type": "other"}, {"is_host": "maybe"}):
    bad = params("c10d", endpoint="127.0.0.1:0", **option)
    case(f"c10d {option}", lambda bad=bad: REGISTRY.create_handler(bad))
case("static", static)
# While torch shares its store, an old member never tells a newcomer the master's address.
case("dynamic", dynamic, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
case("lonely", lonely)

LOCAL = {"backend": "c10d", "endpoint": "127.0.0.1:0"}
case("misspelt option", lambda: facts(REGISTRY.create_handler(params(**LOCAL, join_timout=1))))
case("capitals", lambda: params("Own").backend)
case("rank in config", lambda: params(rank=0).config)
case(
    "static, no rank", lambda: facts(REGISTRY.create_handler(params("static", 1, 1, "127.0.0.1:0")))
)
