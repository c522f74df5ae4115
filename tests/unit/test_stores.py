"""One suite for every store, then what is particular to each."""

import contextlib
import importlib.util
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlencode

import psutil
import pytest
import servers
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import environment, eventually, free_port, need

from rolemaker import ConfigError, RendezvousError
from rolemaker.mpi.pmi_server import PmiServer, process_mapping
from rolemaker.mpi.ticket import Ticket
from rolemaker.net import auth, network, serving
from rolemaker.rendezvous import RendezvousParameters, get_rendezvous_handler
from rolemaker.rendezvous.parameters import parse_url
from rolemaker.rendezvous.registry import is_backend
from rolemaker.roles.endpoint import Endpoint
from rolemaker.store import c10d, c10d_server
from rolemaker.store import c10d_wire as wire
from rolemaker.store.base import PrefixStore
from rolemaker.store.etcd import EtcdStore
from rolemaker.store.files import FolderStore, RemoteStore
from rolemaker.testing.processes import ProcessSet

ANY_PORT = Endpoint("127.0.0.1", 0)
TORCH_SERVER = """
import socket, sys, time, torch.distributed as dist
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
store = dist.TCPStore(
    "127.0.0.1", int(sys.argv[1]), is_master=True, master_listen_fd=listener.detach()
)
store.set("from torch", "hello")
print("ready", flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def torch_server():
    need(importlib.util.find_spec("torch"), "torch")
    port = free_port()
    with ProcessSet() as crew:
        server = crew.start([sys.executable, "-c", TORCH_SERVER, str(port)], environment())
        eventually(lambda: server.outcome(0).stdout)
        yield Endpoint("127.0.0.1", port)


@pytest.fixture
def embedded():
    with contextlib.closing(c10d.host(ANY_PORT, None, False)) as store:
        yield store


@pytest.fixture(params=["embedded", "torch_server", "tmp_path", "ftp", "etcd"])
def connect(request):
    """A function that gives a new client of one store."""
    place = request.getfixturevalue(request.param)
    opener = {
        "embedded": lambda: c10d.C10dStore(place.endpoint),
        "torch_server": lambda: c10d.C10dStore(place),
        "tmp_path": lambda: FolderStore(place / "a b é"),
        "ftp": lambda: RemoteStore(place + "/folder"),
        "etcd": lambda: EtcdStore(Endpoint.parse(place), "/test"),
    }[request.param]
    prefix = os.urandom(4).hex()
    with contextlib.ExitStack() as stack:
        yield lambda: PrefixStore(stack.enter_context(contextlib.closing(opener())), prefix)


def test_values(connect):
    store, other = connect(), connect()
    for key in ("a", "a/b", "../up", "é *?[x]", "a.value"):
        assert store.get(key) is None
        for value in (b"first", bytes(range(256)) * 500 + key.encode()):
            store.set(key, value)
            assert store.get(key) == other.get(key) == value


def test_waiting(connect):
    store, other = connect(), connect()
    assert store.wait("key", 0.05) is None
    timer = threading.Timer(0.7, other.set, ("key", b"late"))
    timer.start()
    assert store.wait("key", 60) == b"late"
    timer.join()


def test_items_from_many_clients(connect):
    assert connect().items("list") == []
    expected = [b"item %d" % number for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda store, item: store.add_item("list", item),
                [connect() for _ in expected],
                expected,
            )
        )
    store = connect()
    eventually(lambda: sorted(store.items("list")) == expected)


def test_compare_and_set_loses_no_update(connect):
    store = connect()
    if not store.can_compare_set:
        with pytest.raises(ValueError, match="static joins only"):
            store.compare_set("n", None, b"0")
        return
    assert store.compare_set("n", b"other", b"1") is None
    assert store.compare_set("n", None, b"0") == store.compare_set("n", None, b"9") == b"0"

    def count(client, name):
        for _ in range(10):
            while True:
                seen = client.get("n")
                if name not in seen.split() and client.compare_set("n", seen, seen + b" " + name):
                    continue
                break
            name += b"x"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, [connect() for _ in "abcd"], [b"a", b"b", b"c", b"d"]))
    assert len(set(store.get("n").split())) == 41


def test_torchs_own_keys_are_read(torch_server):
    assert c10d.C10dStore(torch_server).get("from torch") == b"hello"


TORCH_CLIENT = """
import sys, torch.distributed as dist
for port in sys.argv[1:]:
    store, keys = dist.TCPStore("127.0.0.1", int(port)), [f"many/{n}" for n in range(300)]
    before = store.num_keys()
    store.set("k", "v"), store.append("k", "w"), store.multi_set(keys, keys)
    print(
        store.get("k"), store.add("n", 2), store.add("n", 3), store.multi_get(keys)[-1],
        store.delete_key("k"), store.delete_key("k"), store.check(["k"]), store.num_keys() - before,
        set(keys) < set(store.list_keys()),
    )
"""


def test_torchs_client_is_served_as_by_its_own_server(embedded, torch_server):
    ports = [str(torch_server.port), str(embedded.endpoint.port)]
    text = subprocess.check_output([sys.executable, "-c", TORCH_CLIENT, *ports], timeout=120)
    assert text == b"b'vw' 2 5 b'many/299' True False False 301 True\n" * 2


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1"])
def test_it_listens_only_where_asked_and_hands_the_port_back(host):
    with contextlib.closing(c10d.host(Endpoint(host, 0), None, True)) as store:
        address, port = store.endpoint
        listening = [
            c.laddr
            for c in psutil.net_connections()
            if c.status == "LISTEN" and c.pid == os.getpid()
        ]
        assert [each.ip for each in listening if each.port == port] == [
            Endpoint(host).canonical().host
        ]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as own_server:
        own_server.bind((address, port))


def is_dropped(connection):
    with connection, contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


HELLO = wire.VALIDATE + wire.MAGIC


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"GET / HTTP/1.1\r\n",
        HELLO + b"\xff",
        HELLO + wire.SET + b"\xff" * 8,
        HELLO + wire.SET + b"\1",
    ],
    ids=["silent", "foreign", "unknown", "huge", "unfinished"],
)
def test_a_bad_client_is_dropped_and_the_rest_are_served(embedded, monkeypatch, data):
    monkeypatch.setattr(serving, "SILENCE_LIMIT", 0.5)
    connection = network.connect(embedded.endpoint, 30)
    connection.sendall(data)
    assert is_dropped(connection)
    assert embedded.compare_set("key", None, b"1") == b"1"


def test_memory_and_connections_are_limited(embedded, monkeypatch):
    monkeypatch.setattr(c10d_server, "MOST_BYTES", 1 << 20)
    greedy = c10d.C10dStore(embedded.endpoint)
    with pytest.raises(RendezvousError, match="was lost"):
        for number in range(20):
            greedy.compare_set(str(number), None, bytes(100_000))
    with pytest.raises(RendezvousError, match="8 MiB"):
        embedded.set("key", bytes(9 << 20))
    monkeypatch.setattr(serving, "MOST_CONNECTIONS", 1)
    with pytest.raises(RendezvousError):
        c10d.C10dStore(embedded.endpoint)
    assert embedded.get("0") == bytes(100_000)


@pytest.fixture
def coordinator():
    listeners = network.listen(ANY_PORT)
    ticket = Ticket(Endpoint(*listeners[0].getsockname()), "right")
    server = PmiServer(listeners, ticket.secret, 1000, 30)
    server.start()
    yield ticket
    server.stop()


def test_both_servers_ask_for_the_secret(coordinator):
    with contextlib.closing(c10d.host(ANY_PORT, "right", False)) as store:
        for secret in (None, "wrong"):
            with pytest.raises(RendezvousError, match="ROLEMAKER_SECRET"):
                c10d.C10dStore(store.endpoint, secret)
        c10d.C10dStore(store.endpoint, "right").close()
    with pytest.raises(RendezvousError, match="ROLEMAKER_SECRET"):
        coordinator._replace(secret="wrong").connect_pmi(0)


def test_an_early_rank_is_held_until_the_last_starts_mpi():
    listeners = network.listen(ANY_PORT)
    ticket = Ticket(Endpoint(*listeners[0].getsockname()), "right")
    server = PmiServer(listeners, ticket.secret, 2, 30)
    server.start()
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        early, late = (stack.enter_context(ticket.connect_pmi(rank)) for rank in range(2))
        early.sendall(b"cmd=get key=PMI_process_mapping\n")
        assert not select.select([early], [], [], 0.3)[0]
        late.sendall(b"cmd=init pmi_version=1\n")
        assert early.recv(100) == b"cmd=get_result rc=0 value=(vector,(0,1,2))\n"


def send_and_hang_up(connection, data):
    with contextlib.suppress(OSError):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    assert is_dropped(connection)


def test_fuzzing_the_store(embedded, caplog):
    pieces = st.one_of(
        st.integers(0, 18).map(lambda code: bytes([code])),
        st.sampled_from([b"", b"k", b"9" * 30, b"-1"]).map(wire.frame),
        st.sampled_from([0, 1, 2, 2**63 - 1, 2**64 - 1]).map(wire.LENGTH.pack),
        st.binary(max_size=9),
    )

    @seed(1)
    @settings(max_examples=400, deadline=None, database=None)
    @given(st.lists(pieces, max_size=20))
    def attempt(parts):
        send_and_hang_up(network.connect(embedded.endpoint, 30), HELLO + b"".join(parts))
        assert embedded.compare_set("sound", None, b"yes") == b"yes"

    attempt()
    assert not caplog.records
    assert not embedded._server._waiting


def test_fuzzing_the_coordinator(coordinator, caplog):
    words = [
        b"cmd=put",
        b"cmd=get",
        b"cmd=init",
        b"cmd=barrier_in",
        b" key=k",
        b" value=",
        b"=",
        b" ",
    ]
    pieces = st.one_of(
        st.sampled_from([*words, b"\n", b"\n", b"x" * 5000, b"[" * 3000]), st.binary(max_size=5)
    )
    ranks = iter(range(1, 1000))

    @seed(2)
    @settings(max_examples=300, deadline=None, database=None)
    @given(st.lists(pieces, max_size=12), st.booleans())
    def attempt(parts, is_introduced):
        if is_introduced:
            connection = coordinator.connect_pmi(next(ranks))
        else:
            connection = network.connect(coordinator.endpoint, 30)
            auth.prove(connection, coordinator.secret)
        with connection, contextlib.suppress(OSError):
            connection.sendall(b"".join(parts))

    attempt()
    with coordinator.connect_pmi(0) as sound:
        sound.sendall(b"cmd=get_universe_size\n")
        assert sound.recv(99) == b"cmd=universe_size rc=0 size=1000\n"
    assert not caplog.records


def test_process_mappings():
    assert process_mapping("aabb") == "(vector,(0,2,2))"
    assert process_mapping("abab") == "(vector,(0,2,1),(0,2,1))"
    assert process_mapping("aabbccccdddd") == "(vector,(0,2,2),(2,2,4))"


def test_etcd_ignores_the_proxy_and_forgets_a_finished_job(etcd, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    store = EtcdStore(Endpoint.parse(etcd), "/brief", ttl=2)
    store.set("key", b"1")
    assert store.wait("other", 4) is None
    assert store.get("key") == b"1"  # use has renewed the lease
    onlooker = EtcdStore(Endpoint.parse(etcd), "/")
    assert onlooker.get("brief/key") == b"1"
    eventually(lambda: onlooker.get("brief/key") is None)


def test_etcd_over_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    need(shutil.which("openssl"), "openssl")
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/O=test"]
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*request, *names], check=True, capture_output=True, timeout=60)
    options = [
        "--cert-file",
        cert,
        "--key-file",
        key,
        "--trusted-ca-file",
        cert,
        "--client-cert-auth",
    ]
    with servers.etcd(tmp_path, *options, scheme="https") as endpoint:
        tls = {"protocol": "https", "ca_cert": str(cert)}
        store = EtcdStore(Endpoint.parse(endpoint), "/tls", cert=str(cert), key=str(key), **tls)
        assert store.compare_set("key", None, b"1") == b"1"
        with pytest.raises(RendezvousError, match="cert and key"):
            EtcdStore(Endpoint.parse(endpoint), "/tls", **tls)
        for torchs in (
            {"ca_cert": cert, "ssl_cert": cert, "ssl_cert_key": key},
            {"cacert": cert, "cert": cert, "key": key},
        ):
            with join_alone(f"etcd-v2://{endpoint}?{urlencode(torchs)}") as handler:
                assert handler.next_rendezvous().world_size == 1


def join_alone(url):
    backend, endpoint, options = parse_url(url, is_backend)
    options |= {"membership": "static", "join_timeout": 20}
    return get_rendezvous_handler(RendezvousParameters(backend, endpoint, "job", 1, 1, **options))


def test_etcd_with_a_user_several_endpoints_and_a_restart(tmp_path):
    port, password = free_port(), "p@ss:w,rd"
    endpoints = f"127.0.0.1:{free_port()},127.0.0.1:{port}"  # nothing listens at the first
    with servers.etcd(tmp_path, port=port):
        admin = EtcdStore(Endpoint("127.0.0.1", port), "/admin")
        admin._post("auth/user/add", {"name": "root", "password": password})
        admin._post("auth/role/add", {"name": "root"})
        admin._post("auth/user/grant", {"user": "root", "role": "root"})
        admin._post("auth/enable", {})
        for url in (f"etcd://{endpoints}", f"etcd://root:hidden@{endpoints}"):
            with pytest.raises(RendezvousError, match="options user, password") as info:
                join_alone(url)
            assert "hidden" not in str(info.value)
        join_alone(f"etcd://{endpoints}?user=root&password={quote(password)}").shutdown()
        handler = join_alone(f"etcd://root:{quote(password)}@{endpoints}")
        store = handler.next_rendezvous().store
        store.set("key", b"kept")
    with handler, ThreadPoolExecutor() as pool:
        answer = pool.submit(store.compare_set, "key", b"kept", b"changed")
        with servers.etcd(tmp_path, port=port):
            assert answer.result(60) == b"changed"


def test_etcd_that_stays_away_is_given_up(tmp_path):
    with servers.etcd(tmp_path) as endpoint:
        store = EtcdStore(Endpoint.parse(endpoint), "/lost", read_timeout=2)
    with pytest.raises(RendezvousError, match=f"etcd at {endpoint} is unusable"):
        store.get("key")


def test_s3_options_and_buckets(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with servers.s3() as url:
        options = {"endpoint_url": url, "key": "1", "secret": "s", "anon": "false"}
        files = pytest.importorskip("s3fs").S3FileSystem(**options | {"anon": False})
        files.mkdir("bucket")
        with join_alone(f"s3://bucket/jobs?{urlencode(options)}") as handler:
            assert handler.next_rendezvous().rank == 0
            assert handler._whole_store._files.anon is False
        with pytest.raises(ConfigError, match="bucket of s3://bukcet/jobs does not exist"):
            join_alone(f"s3://bukcet/jobs?{urlencode(options)}")
        assert files.ls("", refresh=True) == ["bucket"]


def test_a_remote_store_keeps_its_password_out_of_errors():
    with pytest.raises(RendezvousError) as info:
        RemoteStore(f"ftp://me:hidden@127.0.0.1:{free_port()}/folder")
    assert "hidden" not in str(info.value)
