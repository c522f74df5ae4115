"""This host's address, and ports on it."""

import socket

from rolemaker.endpoint import Endpoint
from rolemaker.errors import ConfigError
from rolemaker.settings import variable

LOOPBACK = "127.0.0.1"


def own_address(*, shared_with_other_hosts: bool) -> str:
    """The address to publish. A job on one host stays on loopback unless told otherwise."""
    if address := variable("ROLEMAKER_ADDRESS"):
        return Endpoint.parse(address, need_port=False).host
    if interface := variable("ROLEMAKER_INTERFACE"):
        interfaces = _interfaces()
        if interface not in interfaces:
            raise ConfigError(
                f"ROLEMAKER_INTERFACE is {interface!r}, which is down or has no address. "
                f"Use one of: {', '.join(interfaces)}."
            )
        return interfaces[interface][0]
    return _reachable_address() if shared_with_other_hosts else LOOPBACK


def _reachable_address() -> str:
    """What the host's name resolves to, unless that is loopback (Debian's 127.0.1.1) or foreign."""
    owned = [address for addresses in _interfaces().values() for address in addresses]
    owned = [address for address in owned if not Endpoint(address).is_loopback]
    try:
        named = [str(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None)]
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


def hold_port(address: str) -> socket.socket:
    """Bind a free port for ``address``, so that nobody else picks it until the socket closes."""
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        holder.bind((address, 0))
    except OSError:  # an advertised address need not be this host's own
        holder.bind(("", 0))
    return holder
