"""This host's addresses, and sockets on them."""

import contextlib
import errno
import math
import os
import socket
import struct

from rolemaker import settings
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint

LOOPBACK = "127.0.0.1"


def host_key() -> str:
    """Equal for processes that can share memory and reach each other on loopback."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot_id:
        parts.append(boot_id.read(13))
        parts += [str(os.stat(f"/proc/self/ns/{kind}").st_ino) for kind in ("net", "ipc", "pid")]
        parts.append(str(os.stat("/dev/shm").st_dev))
    return "/".join(parts)


def own_address(shared_with_other_hosts: bool, towards: Endpoint | None = None) -> str:
    """The address to publish. A job on one host stays on loopback unless told otherwise.

    ``towards`` is an endpoint that all hosts reach. The route to it decides which network is used.
    """
    if address := settings.host(settings.ADDRESS):
        return address
    if (bind := settings.host(settings.BIND)) and bind not in ("0.0.0.0", "::"):
        return bind
    if interface := settings.variable(settings.INTERFACE):
        interfaces = _interfaces()
        if interface not in interfaces:
            raise ConfigError(
                f"ROLEMAKER_INTERFACE is {interface!r}, which is down or has no address. "
                f"Use one of: {', '.join(interfaces)}."
            )
        return interfaces[interface][0]
    if not shared_with_other_hosts:
        return LOOPBACK
    return (towards and _source_address(towards)) or _reachable_address()


def _source_address(towards: Endpoint) -> str | None:
    with contextlib.suppress(OSError):
        address = _resolve(towards.host)[0]
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, towards.port or 1))  # picks a route, and sends nothing
            source: str = probe.getsockname()[0]
        return None if Endpoint(source).is_loopback else source
    return None


def _resolve(host: str) -> list[str]:
    found = socket.getaddrinfo(Endpoint(host).canonical().host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(info[4][0]) for info in found))


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _reachable_address() -> str:
    """An address of this host for others to use: what its name resolves to, if that is on an
    interface and is not loopback (Debian's 127.0.1.1); else any interface's; else loopback."""
    owned = [address for addresses in _interfaces().values() for address in addresses]
    owned = [address for address in owned if not Endpoint(address).is_loopback]
    try:
        named = _resolve(socket.gethostname())
    except OSError:
        named = []
    return next((address for address in named + owned if address in owned), LOOPBACK)


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, IPv4 first."""
    import psutil  # slow to import, and a job on one host never needs it

    states = psutil.net_if_stats()
    found: dict[str, list[str]] = {}
    for name, entries in psutil.net_if_addrs().items():
        for family, address, *_ in sorted(entries, key=lambda entry: entry.family):
            is_routable = family in (socket.AF_INET, socket.AF_INET6) and "%" not in address
            if is_routable and name in states and states[name].isup:
                found.setdefault(name, []).append(address)
    return found


def interface_of(host: str) -> str | None:
    """The name of the interface that has an address of ``host``, if this host has one."""
    with contextlib.suppress(OSError):
        addresses = set(_resolve(host))
        return next((name for name, its in _interfaces().items() if addresses & set(its)), None)
    return None


def hold_port(address: str) -> socket.socket:
    """Bind a free port for ``address``, so that nobody else picks it until the socket closes."""
    holder = socket.socket(_family(address))
    try:
        holder.bind((address, 0))
    except OSError:  # an advertised address need not be this host's own
        holder.bind(("", 0))
    return holder


def free_port(address: str, held: contextlib.ExitStack | None = None) -> int:
    """A free port for ``address``. With ``held``, it stays reserved until that stack closes."""
    with contextlib.ExitStack() as own:
        port: int = (held or own).enter_context(hold_port(address)).getsockname()[1]
    return port


def is_own(host: str) -> bool:
    """Whether ``host`` has an address of this host."""
    try:
        for probe in _listen_on(host, 0):
            probe.close()
    except OSError:
        return False
    return True


def listen(endpoint: Endpoint, or_own_address: bool = False) -> list[socket.socket]:
    """Listen on the addresses of ``endpoint`` that are this host's, or on ``ROLEMAKER_BIND``.

    With ``or_own_address``, an endpoint that is not this host's is taken to be forwarded to it.
    """
    if bind := settings.host(settings.BIND):
        if not (or_own_address or is_own(endpoint.host)):
            raise OSError(errno.EADDRNOTAVAIL, f"{endpoint.host} is not an address of this host")
        return _listen_on(bind, endpoint.port or 0)
    try:
        return _listen_on(endpoint.host, endpoint.port or 0)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL or not or_own_address:
            raise
    return [_listener(_reachable_address(), endpoint.port or 0)]


def _listen_on(host: str, port: int) -> list[socket.socket]:
    try:
        addresses = _resolve(host)
    except OSError:
        addresses = []
    if not Endpoint(host).is_loopback and any(Endpoint(each).is_loopback for each in addresses):
        addresses.append(_reachable_address())  # other hosts resolve this one's name differently
    listeners: list[socket.socket] = []
    with contextlib.ExitStack() as on_failure:
        for address in dict.fromkeys(addresses):
            try:
                listeners.append(on_failure.enter_context(_listener(address, port)))
                port = listeners[0].getsockname()[1]
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        on_failure.pop_all()
    if not listeners:
        raise OSError(errno.EADDRNOTAVAIL, f"{host} is not an address of this host")
    return listeners


def _listener(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=socket.SOMAXCONN)


def connect(endpoint: Endpoint, timeout: float) -> socket.socket:
    address = (endpoint.canonical().host, endpoint.port)
    connection = socket.create_connection(address, timeout if timeout < math.inf else None)
    if connection.getsockname() == connection.getpeername():
        # TCP lets a client that retries a free local port connect to itself, and so take it.
        reset_on_close(connection)
        connection.close()
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        chunk = connection.recv(min(count - len(data), 1 << 20))
        if not chunk:
            raise ConnectionResetError("the server closed the connection")
        data += chunk
    return bytes(data)


def reset_on_close(connection: socket.socket) -> None:
    """Make ``close`` reset the connection, which leaves no TIME_WAIT to keep the port busy."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def keep_alive(connection: socket.socket, seconds: float) -> None:
    """Fail the connection once the other host has been silent for ``seconds``.

    The kernels exchange the probes, so a process that is busy or stopped does not count as silent.
    """
    if seconds < math.inf and hasattr(socket, "TCP_USER_TIMEOUT"):
        interval = min(60, max(1, int(seconds / 5)))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_KEEPIDLE, interval),
            (socket.TCP_KEEPINTVL, interval),
            (socket.TCP_USER_TIMEOUT, int(min(max(seconds, 1), 10**6) * 1000)),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
