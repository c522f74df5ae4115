import contextlib
import datetime
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import caught, eventually, free_port

from rolemaker import ConfigError, Plan, RendezvousError
from rolemaker.cluster import detect
from rolemaker.rendezvous import (
    RendezvousClosedError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousTimeoutError,
    get_rendezvous_handler,
    register,
    rendezvous_handler_registry,
)
from rolemaker.rendezvous.foreign_calls import ForeignCalls
from rolemaker.rendezvous.parameters import parse_url
from rolemaker.rendezvous.registry import is_backend

QUICK = {"keep_alive_interval": 0.1, "keep_alive_max_attempt": 20, "last_call_timeout": 0.5}


@pytest.fixture(params=["c10d", "file", "etcd"])
def member(request, tmp_path):
    """A function that makes one member's handler."""
    endpoint = {
        "c10d": lambda: f"127.0.0.1:{free_port()}",
        "file": lambda: str(tmp_path),
        "etcd": lambda: request.getfixturevalue("etcd"),
    }[request.param]()
    run_id = os.urandom(4).hex()
    with contextlib.ExitStack() as stack:

        def make(least, most=None, **options):
            options = {"join_timeout": 60, **QUICK, **options}
            params = RendezvousParameters(
                request.param, endpoint, run_id, least, most or least, **options
            )
            return stack.enter_context(get_rendezvous_handler(params))

        yield make


def together(*calls, gap=0.0):
    """The result or the error of each call."""
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [(pool.submit(call), time.sleep(gap))[0] for call in calls]
    return [future.exception() or future.result() for future in futures]


def meet(*handlers):
    return together(*(handler.next_rendezvous for handler in handlers))


def joining(member, size, **options):
    return lambda: member(size, **options).next_rendezvous()


def test_a_misspelt_option_is_refused_and_torchs_idle_ones_are_taken(member):
    with pytest.raises(ConfigError, match=r"no option 'join_timout'\. Use one of: join_timeout"):
        member(1, join_timout=5)
    assert member(1, close_timeout=30, heartbeat_timeout=5).next_rendezvous().world_size == 1


@pytest.mark.parametrize("membership", ["static", "dynamic"])
def test_stated_ranks_are_honoured_in_any_order(member, membership):
    calls = [joining(member, 3, rank=rank, membership=membership) for rank in (2, 1, 0)]
    infos = together(*calls, gap=0.2)
    assert [(info.rank, info.world_size) for info in infos] == [(2, 3), (1, 3), (0, 3)]
    infos[0].store.set("key", b"shared")
    assert infos[1].store.wait("key", 30) == b"shared"


def test_static_ranks_are_handed_out_within_ranges(member):
    wishes = [range(2, 4), range(2), 3, range(2)]
    calls = [joining(member, 4, rank=rank, membership="static", host="any") for rank in wishes]
    ranks = [info.rank for info in together(*calls)]
    assert (ranks[0], ranks[2], {ranks[1], ranks[3]}) == (2, 3, {0, 1})


@pytest.mark.parametrize("membership", ["static", "dynamic"])
def test_one_that_never_comes_is_named(member, membership):
    options = {"plan": Plan([1, 1, 2]), "join_timeout": 3, "membership": membership}
    for error in together(*(joining(member, 3, rank=rank, **options) for rank in (0, 2))):
        assert "worker 1 (rank 1) did not come" in str(error)


@pytest.mark.parametrize("membership", ["static", "dynamic"])
def test_a_host_that_gives_up_tells_the_others_why(membership):
    endpoint = f"127.0.0.1:{free_port()}"

    def join(rank, limit):
        options = {"plan": Plan([1, 1, 2]), "join_timeout": limit, "membership": membership}
        params = RendezvousParameters("c10d", endpoint, "job", 3, 3, rank=rank, **options)
        with get_rendezvous_handler(params) as handler:
            handler.next_rendezvous()

    for error in together(lambda: join(0, 3), lambda: join(2, 60)):
        assert "in time: worker 1 (rank 1) did not come" in str(error)


def test_a_leader_that_gives_up_just_after_a_member_is_not_blamed(member):
    options = {"plan": Plan([1, 1, 2]), "membership": "static"}
    leader = member(3, rank=0, join_timeout=2.5, **options)
    leader._beat = lambda: None  # as between its last beat and its answer
    follower = member(3, rank=2, join_timeout=2, **options)
    for error in meet(leader, follower):
        assert "worker 1 (rank 1) did not come" in str(error)


@pytest.mark.parametrize("membership", ["static", "dynamic"])
@pytest.mark.parametrize("claims", [[(3, 0), (3, 1), (3, 1)], [(3, 0), (3, 0)], [(3, 0), (4, 1)]])
def test_conflicts_show_both_claims(member, membership, claims):
    calls = [joining(member, size, rank=rank, membership=membership) for size, rank in claims]
    for error in together(*calls, gap=0.3):
        assert isinstance(error, RendezvousError)
        assert str(error).count("\n  pid ") == 2


def test_a_second_static_join_reads_nothing_stale(member):
    first = [member(2, rank=rank, membership="static") for rank in (0, 1)]
    meet(*first)[0].store.set("key", b"stale")
    late = member(2, rank=1, membership="static")
    infos = together(late.next_rendezvous, first[0].next_rendezvous, gap=0.7)
    assert [(info.generation, info.store.get("key")) for info in infos] == [(1, None)] * 2
    assert first[1].has_changed()


def crash(handler):
    """As far as the others can tell."""
    handler._stopping.set()


def test_members_come_and_go(member):
    first, second = member(2, 3), member(2, 3)
    infos = meet(first, second)
    assert sorted(info.rank for info in infos) == [0, 1]
    assert not first.has_changed()
    infos[0].store.set("key", b"stale")

    def rejoin(handler):
        return lambda: eventually(handler.has_changed) and handler.next_rendezvous()

    third = member(2, 3)
    grown = together(rejoin(first), rejoin(second), third.next_rendezvous)
    assert [info.rank for info in grown] == [infos[0].rank, infos[1].rank, 2]
    assert {(i.world_size, i.restart_count, i.store.get("key")) for i in grown} == {(3, 1, None)}

    assert "stayed full" in str(caught(member(2, 3, join_timeout=0.5).next_rendezvous))
    crash(second)
    shrunk = together(rejoin(first), rejoin(third))
    assert [(info.rank, info.world_size, info.restart_count) for info in shrunk] == [
        (0, 2, 2),
        (1, 2, 2),
    ]
    assert shrunk[0].generation > grown[0].generation > infos[0].generation


@pytest.mark.parametrize("ending", ["closed", "crashed"])
def test_a_job_id_can_be_used_again(member, ending):
    old = [member(2, rank=rank) for rank in (0, 1)]
    meet(*old)[0].store.set("key", b"stale")
    for handler in old:
        handler.set_closed() if ending == "closed" else crash(handler)
    infos = meet(*(member(2, rank=rank) for rank in (0, 1)))
    assert [(i.rank, i.restart_count, i.store.get("key")) for i in infos] == [
        (0, 0, None),
        (1, 0, None),
    ]


def test_a_foreign_job_and_a_busy_port_are_refused():
    port = free_port()

    def params(run_id, rank):
        return RendezvousParameters("static", f"127.0.0.1:{port}", run_id, 2, 2, rank=rank)

    with get_rendezvous_handler(params("ours", 0)):
        for rank in (0, 1):
            with pytest.raises(RendezvousError, match=r"(?s)id 'ours'.*id 'theirs'"):
                get_rendezvous_handler(params("theirs", rank))
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(RendezvousError, match=f":{port}: Address already in use"),
    ):
        get_rendezvous_handler(params("ours", 0))


def test_what_another_program_left_in_the_store_is_refused(tmp_path):
    (tmp_path / "rolemaker-job").mkdir()
    (tmp_path / "rolemaker-job/record.value").write_bytes(b"\x80\x04N.")
    with get_rendezvous_handler(
        RendezvousParameters("file", str(tmp_path), "job", 1, 1)
    ) as handler:
        assert "did not write" in str(caught(handler.next_rendezvous))


def test_urls():
    assert parse_url("a:1", is_backend) == ("c10d", "a:1", {})
    assert parse_url("ETCD://[::1]:2/?ttl=5", is_backend) == ("etcd", "[::1]:2", {"ttl": "5"})
    assert parse_url("file:///a%20b", is_backend) == parse_url("/a b", is_backend)
    assert parse_url("hdfs://a/b?user=c", is_backend) == ("file", "hdfs://a/b", {"user": "c"})


PLUGIN = """
from rolemaker.cluster import LaunchInfo
from rolemaker.rendezvous import handler_over
from rolemaker.store.files import FolderStore

def handler(params):
    return handler_over(FolderStore(params.endpoint), params)

def source(env):
    return LaunchInfo(8, int(env["MINE"])) if "MINE" in env else None
"""
ENTRY_POINTS = """
[rolemaker.rendezvous]
broken = no_such_module:handler
mine = my_plugin:handler
[rolemaker.launchers]
broken = no_such_module:source
mine = my_plugin:source
"""


def test_plugins(tmp_path, monkeypatch):
    (tmp_path / "my_plugin.py").write_text(PLUGIN)
    (tmp_path / "my_plugin-1.dist-info").mkdir()
    (tmp_path / "my_plugin-1.dist-info/METADATA").write_text("Name: my_plugin\nVersion: 1\n")
    (tmp_path / "my_plugin-1.dist-info/entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)

    def handler(name):
        return get_rendezvous_handler(RendezvousParameters(name, str(tmp_path), "job", 1, 1))

    with handler("mine") as mine:
        assert mine.next_rendezvous().rank == 0
    with pytest.raises(ConfigError, match="no_such_module"):
        handler("broken")
    with pytest.raises(ConfigError, match=r"static, c10d, file, etcd, etcd-v2, .*broken, mine"):
        handler("unknown")
    with pytest.raises(ConfigError, match="already"):
        register("c10d", handler)
    with pytest.warns(RuntimeWarning, match="broken"):
        assert detect({"MINE": "3", "RANK": "0"}).rank == 3


def test_an_earlier_jobs_claims_are_not_blamed(tmp_path):
    def join(rank):
        params = RendezvousParameters("file", str(tmp_path), "job", 3, 3, rank=rank)
        params.config |= {"membership": "static", "join_timeout": 0.5}
        return lambda: get_rendezvous_handler(params).next_rendezvous()

    together(join(0), join(1))
    assert "rank 0 did not come" in str(caught(join(1)))


def test_torchs_queries_on_our_own_handlers(member):
    first, second = member(1, 2), member(1, 2)
    first.next_rendezvous()
    assert (first.num_nodes_waiting(), first.is_closed()) == (0, False)
    assert first.get_backend() in ("c10d", "file", "etcd")

    def admit():
        return eventually(first.num_nodes_waiting), first.next_rendezvous().world_size

    assert together(admit, second.next_rendezvous)[0] == (1, 2)
    second.set_closed()
    assert first.is_closed()
    assert isinstance(caught(first.next_rendezvous), RendezvousClosedError)


def test_a_handler_of_the_first_release_gains_torchs_queries():
    class Lonely(RendezvousHandler):
        def next_rendezvous(self):
            return RendezvousInfo(0, 1, "store", 5)

    register("lonely", lambda params: Lonely())
    params = RendezvousParameters("Lonely", "", "job", 1, 1)
    for make in (get_rendezvous_handler, rendezvous_handler_registry.create_handler):
        handler = make(params)
        assert (type(handler), handler.next_rendezvous().generation) == (Lonely, 5)
        assert (handler.get_backend(), handler.get_run_id()) == ("lonely", "job")
        assert (handler.is_closed(), handler.num_nodes_waiting()) == (False, 0)


def test_counting_in_torchs_way_loses_nothing(tmp_path):
    params = RendezvousParameters("file", str(tmp_path), "job", 1, 1)
    with rendezvous_handler_registry.create_handler(params) as handler:
        store = handler.next_rendezvous().store
        sums = together(*[lambda: [store.add("count", 1) for _ in range(20)]] * 4)
        assert sorted(total for each in sums for total in each) == list(range(1, 81))
        store.set_timeout(datetime.timedelta(seconds=0.1))
        assert isinstance(caught(store.get, "absent"), RendezvousTimeoutError)


def test_a_handler_may_pass_its_parameters_on_to_another_backend(tmp_path):
    def alias(params):
        params.backend, params.endpoint = "file", str(tmp_path)
        return get_rendezvous_handler(params)

    register("alias", alias)
    with get_rendezvous_handler(RendezvousParameters("alias", "", "job", 1, 1)) as handler:
        assert (handler.get_backend(), handler.next_rendezvous().rank) == ("alias", 0)


def test_a_foreign_call_that_never_returns_is_given_up():
    calls, release = ForeignCalls("mine"), threading.Event()
    assert "'mine' has stopped answering" in str(caught(calls.call, release.wait, limit=0.2))
    assert isinstance(caught(calls.call, int), RendezvousError)  # at once, though it has no limit
    release.set()
    eventually(lambda: caught(calls.call, int) is None)
    assert isinstance(caught(calls.call, int, "x"), ConfigError)
    calls.close()
