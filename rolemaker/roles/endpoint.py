"""The one way to parse and print ``host:port``."""

import re
import socket
from typing import NamedTuple

from rolemaker._util.text import clean, is_count
from rolemaker.errors import ConfigError

_BRACKETED = re.compile(r"\[(.*)\](?::(.*))?")
_HOST_NAME = re.compile(r"\w[\w.-]*")


class Endpoint(NamedTuple):
    """A host and, if one was given, a port."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str, *, need_port: bool = True) -> "Endpoint":
        """Read ``host:port``, ``[ipv6]:port`` or, unless ``need_port``, a bare host."""
        text = clean(text)
        if bracketed := _BRACKETED.fullmatch(text):
            host, port = bracketed.groups()
        elif text.count(":") == 1:
            host, port = map(str.strip, text.split(":"))
        else:
            host, port = text, None
        if not (_is_ipv6(host) or _HOST_NAME.fullmatch(host)):
            raise ConfigError(f"{text!r} has no valid host. Write host:port or [ipv6]:port.")
        if port is None and not need_port:
            return cls(host)
        if port is None or not is_count(port) or int(port) > 65535:
            raise ConfigError(f"{text!r} needs a port from 0 to 65535. Write host:port.")
        return cls(host, int(port))

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def canonical(self) -> "Endpoint":
        """A form in which two spellings of one address are equal. Looks nothing up."""
        host = self.host.lower()
        if ":" in host:
            address, mark, zone = host.partition("%")
            packed = socket.inet_pton(socket.AF_INET6, address)
            host = socket.inet_ntop(socket.AF_INET6, packed) + mark + zone
        return Endpoint("127.0.0.1" if host == "localhost" else host, self.port)

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"127(\.\d+){3}|::1", self.canonical().host))


def _is_ipv6(host: str) -> bool:
    if ":" not in host:
        return False
    try:
        socket.inet_pton(socket.AF_INET6, host.partition("%")[0])
    except (OSError, ValueError):
        return False
    return True
