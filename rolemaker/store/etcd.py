"""A store in etcd, through API v3."""

import contextlib
import hashlib
import os
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any

from rolemaker import network
from rolemaker.endpoint import Endpoint
from rolemaker.errors import ConfigError, RendezvousError
from rolemaker.polling import looks
from rolemaker.store.base import Store


class EtcdStore(Store):
    """All keys under ``prefix`` share one lease, which any client's use renews.

    So they outlive any one node, and vanish ``ttl`` seconds after the last.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        prefix: str,
        *,
        ttl: int = 600,
        read_timeout: float = 60.0,
        patience: float = 0.0,
        protocol: str = "http",
        ca_cert: str | None = None,
        cert: str | None = None,
        key: str | None = None,
    ) -> None:
        try:
            import etcd3gw
        except ImportError:
            raise ConfigError("The etcd store needs a client. Run 'pip install etcd3gw'.") from None
        self._endpoint, self._prefix, self._ttl = endpoint, prefix.rstrip("/") + "/", ttl
        self._lease = int.from_bytes(hashlib.sha256(prefix.encode()).digest()[:7], "big") + 1
        self._renew_at = 0.0
        self._lock = threading.Lock()
        self._client = etcd3gw.Etcd3Client(
            endpoint.host, endpoint.port or 2379, protocol, ca_cert, timeout=read_timeout
        )
        self._client.session.trust_env = False  # never through http_proxy
        self._client.session.cert = (cert, key) if cert and key else cert
        for _ in looks(patience, longest_pause=0.25):  # etcd may be starting along with the job
            with contextlib.suppress(OSError):
                network.connect(Endpoint(endpoint.host, endpoint.port or 2379), 10).close()
                break
        self.get("")  # fails here if etcd cannot be reached

    def get(self, key: str) -> bytes | None:
        with self._session():
            values = self._client.get((self._prefix + key).encode())
        return values[0] if values else None

    def set(self, key: str, value: bytes) -> None:
        with self._session():
            self._post("kv/put", self._put(key, value))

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
        with self._session():
            answer = self._post("kv/txn", transaction)
        if answer.get("succeeded"):
            return value
        found = answer["responses"][0]["response_range"].get("kvs")
        return b64decode(found[0]["value"]) if found else None

    def add_item(self, key: str, item: bytes) -> None:
        self.set(f"{key}/{os.urandom(8).hex()}", item)

    def items(self, key: str) -> list[bytes]:
        with self._session():
            return [value for value, _ in self._client.get_prefix(f"{self._prefix}{key}/".encode())]

    def close(self) -> None:
        self._client.session.close()

    def _put(self, key: str, value: bytes) -> dict[str, Any]:
        name = b64encode((self._prefix + key).encode()).decode()
        return {"key": name, "value": b64encode(value).decode(), "lease": self._lease}

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        return self._client.post(self._client.get_url(path), json=body)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        from etcd3gw.exceptions import Etcd3Exception

        with self._lock:
            try:
                if time.monotonic() >= self._renew_at:
                    with contextlib.suppress(Etcd3Exception):  # another client has granted it
                        self._post("lease/grant", {"ID": self._lease, "TTL": self._ttl})
                    self._post("lease/keepalive", {"ID": self._lease})
                    self._renew_at = time.monotonic() + self._ttl / 4
                yield
            except (Etcd3Exception, OSError) as error:
                detail = getattr(error, "detail_text", None) or error
                raise RendezvousError(
                    f"etcd at {self._endpoint} is unusable ({detail!s:.300}). "
                    "Check that it runs, and the options protocol, ca_cert, cert and key."
                ) from None
