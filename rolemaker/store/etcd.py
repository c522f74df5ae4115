"""A store in etcd, through API v3."""

import contextlib
import hashlib
import os
import threading
import time
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Sequence
from typing import Any

from rolemaker._util.polling import polls
from rolemaker.errors import ConfigError
from rolemaker.net import network
from rolemaker.roles.endpoint import Endpoint
from rolemaker.store.base import Store
from rolemaker.store.errors import RendezvousConnectionError

_PORT = 2379


class EtcdStore(Store):
    """All keys under ``prefix`` share one lease, which every client renews as it makes requests.

    So the keys outlive any one node, and vanish ``ttl`` seconds after the last renewal. A request
    that fails is repeated for ``read_timeout`` seconds, at each of the endpoints in turn.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        prefix: str,
        *,
        more_endpoints: Sequence[Endpoint] = (),
        ttl: int = 600,
        read_timeout: float = 60.0,
        patience: float = 0.0,
        protocol: str = "http",
        ca_cert: str | None = None,
        cert: str | None = None,
        key: str | None = None,
        user: str | None = None,
        password: str | None = None,
    ) -> None:
        try:
            import etcd3gw
        except ImportError:
            raise ConfigError("The etcd store needs a client. Run 'pip install etcd3gw'.") from None
        endpoints = [Endpoint(host, port or _PORT) for host, port in (endpoint, *more_endpoints)]
        self._shown = ", ".join(map(str, endpoints))
        self._prefix, self._ttl = prefix.rstrip("/") + "/", ttl
        self._lease = int.from_bytes(hashlib.sha256(prefix.encode()).digest()[:7], "big") + 1
        self._renew_at = 0.0
        self._login = {"name": user, "password": password or ""} if user else None
        self._retry_time = read_timeout
        # Retry only if the last request succeeded. Otherwise an option is wrong, or the outage has
        # been waited out once already.
        self._may_retry = False
        self._lock = threading.Lock()
        # Move on from a silent endpoint before the other members miss this one's heartbeats.
        timeout = min(read_timeout, 4.0) if more_endpoints else read_timeout
        self._clients = deque(
            etcd3gw.Etcd3Client(host, port or _PORT, protocol, ca_cert, timeout=timeout)
            for host, port in endpoints
        )
        for client in self._clients:
            client.session.trust_env = False  # never through http_proxy
            client.session.cert = (cert, key) if cert and key else cert
        for _ in polls(patience, longest_pause=0.25):  # etcd may be starting along with the job
            if any(map(_is_listening, endpoints)):
                break
        self.get("")  # fails here if etcd cannot be reached

    def get(self, key: str) -> bytes | None:
        values = _values(self._request("kv/range", {"key": self._name(key)}))
        return values[0] if values else None

    def set(self, key: str, value: bytes) -> None:
        self._request("kv/put", self._put(key, value))

    def compare_set(self, key: str, expected: bytes | None, value: bytes) -> bytes | None:
        put = self._put(key, value)
        test: dict[str, Any] = {"target": "CREATE", "create_revision": 0}
        if expected is not None:
            test = {"target": "VALUE", "value": b64encode(expected).decode()}
        transaction = {
            "compare": [{"key": put["key"], "result": "EQUAL", **test}],
            "success": [{"request_put": put}],
            "failure": [{"request_range": {"key": put["key"]}}],
        }
        answer = self._request("kv/txn", transaction)
        if answer.get("succeeded"):
            return value
        values = _values(answer["responses"][0]["response_range"])
        return values[0] if values else None

    def add_item(self, key: str, item: bytes) -> None:
        self.set(f"{key}/{os.urandom(8).hex()}", item)

    def items(self, key: str) -> list[bytes]:
        span = {"key": self._name(key + "/"), "range_end": self._name(key + "0")}  # "/" + 1 is "0"
        return _values(self._request("kv/range", span))

    def stop_retrying(self) -> None:
        self._retry_time = 0.0

    def close(self) -> None:
        for client in self._clients:
            client.session.close()

    def _name(self, key: str) -> str:
        return b64encode((self._prefix + key).encode()).decode()

    def _put(self, key: str, value: bytes) -> dict[str, Any]:
        return {"key": self._name(key), "value": b64encode(value).decode(), "lease": self._lease}

    def _request(self, path: str, body: dict[str, Any]) -> Any:
        """Send a request, with retries. That is safe because every request here is idempotent."""
        from etcd3gw.exceptions import Etcd3Exception

        with self._lock:
            for _ in polls(self._retry_time, longest_pause=0.5):
                for _ in range(len(self._clients)):
                    try:
                        self._renew()
                        answer, self._may_retry = self._post(path, body), True
                        return answer
                    except (Etcd3Exception, OSError) as error:
                        detail = getattr(error, "detail_text", None) or error
                        self._renew_at = 0.0  # a restart forgets who has logged in
                        self._clients.rotate(-1)
                if not (self._may_retry and self._retry_time):
                    break
            self._may_retry = False
        raise RendezvousConnectionError(
            f"etcd at {self._shown} is unusable ({detail!s:.300}). Check that it runs, and the "
            "options user, password, protocol, ca_cert, cert and key."
        )

    def _renew(self) -> None:
        """Log in, and keep the lease alive, if that is due."""
        from etcd3gw.exceptions import Etcd3Exception

        if time.monotonic() < self._renew_at:
            return
        if self._login:
            headers = self._clients[0].session.headers
            headers.pop("Authorization", None)
            headers["Authorization"] = self._post("auth/authenticate", self._login)["token"]
        if not self._post("lease/keepalive", {"ID": self._lease}).get("result", {}).get("TTL"):
            with contextlib.suppress(Etcd3Exception):  # another client has just granted it
                self._post("lease/grant", {"ID": self._lease, "TTL": self._ttl})
        self._renew_at = time.monotonic() + self._ttl / 4

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        client = self._clients[0]
        return client.post(client.get_url(path), json=body)


def _values(answer: dict[str, Any]) -> list[bytes]:
    return [b64decode(pair["value"]) for pair in answer.get("kvs", ())]


def _is_listening(endpoint: Endpoint) -> bool:
    with contextlib.suppress(OSError), network.connect(endpoint, 10):
        return True
    return False
