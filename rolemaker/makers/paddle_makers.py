"""Paddle's environment-driven role makers."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rolemaker.cluster import paddle
from rolemaker.cluster.variables import c10d_url
from rolemaker.collectives.group import Group
from rolemaker.errors import ConfigError
from rolemaker.makers.env import EnvRoleMaker
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Plan
from rolemaker.runtime.context import Context
from rolemaker.settings import INTERFACE, job_id, variable

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rolemaker.makers.options import EnvOptions, PaddleCloudOptions


class PaddleCloudRoleMaker(EnvRoleMaker):
    """Roles from Paddle's variables, or from any other launcher's.

    The variables decide the mode. With ``is_collective=True`` a trainer ignores Paddle's list of
    servers, and any other sign of servers is an error.
    """

    def __init__(self, is_collective: bool = False, **options: "Unpack[EnvOptions]") -> None:
        super().__init__(**options)
        self._is_collective = is_collective

    def _launcher_variables(self) -> Mapping[str, str]:
        if not self._is_collective:
            return os.environ
        env, warning = paddle.as_collective(os.environ)
        _warn(warning)
        return env

    def assign(self) -> tuple[Plan, int]:
        plan, rank = super().assign()
        if self._info.source == paddle.SOURCE.name and not self._is_collective:
            _warn(paddle.warning_about_servers(self._info, os.environ))
        if self._is_collective and "server" in plan.counts:
            raise ConfigError(
                f"is_collective is True, but the job has {plan.summary()}. Pass False, or start "
                "the job with no servers."
            )
        return plan, rank


class GeneralRoleMaker(PaddleCloudRoleMaker):
    """As ``PaddleCloudRoleMaker``, with Paddle's keywords. Generating the roles also connects.

    The processes meet at ``http_ip_port``, which worker 0 hosts, or else in the folder ``path``.
    With ``hdfs_name`` that folder is on HDFS, and ``hdfs_ugi`` names the user. ``use_metric`` and
    ``use_ps_gpu`` are accepted, and have no effect. With ``PADDLE_IS_BARRIER_ALL_ROLE=0`` the
    processes do not connect, and each is alone in its groups.
    """

    _connects_when_generated = True

    def __init__(
        self,
        *,
        path: str | os.PathLike[str] = "",
        hdfs_name: str = "",
        hdfs_ugi: str = "",
        http_ip_port: str = "",
        init_timeout_seconds: float | None = None,
        run_timeout_seconds: float | None = None,
        use_metric: bool = False,
        use_ps_gpu: bool = False,
        **options: "Unpack[PaddleCloudOptions]",
    ) -> None:
        options.setdefault("join_timeout", init_timeout_seconds)
        options.setdefault("timeout", run_timeout_seconds)
        options.setdefault(
            "rendezvous", _meeting(http_ip_port, os.fspath(path), hdfs_name, hdfs_ugi)
        )
        super().__init__(**options)
        is_barrier_all = variable("PADDLE_IS_BARRIER_ALL_ROLE") or "1"
        if is_barrier_all not in ("0", "1"):
            raise ConfigError(
                f"PADDLE_IS_BARRIER_ALL_ROLE is {is_barrier_all!r}. Set it to 0 or 1."
            )
        if is_barrier_all == "0":
            self._context, self._is_connected = Context(self._settings), True
        self._is_mocked, self._is_barrier_all = is_barrier_all == "0", int(is_barrier_all)
        # Paddle's fields, which its subclasses read
        self._hdfs_name, self._hdfs_ugi = hdfs_name, hdfs_ugi
        self._hdfs_path = os.fspath(path).rstrip("/")
        self._http_ip_port = http_ip_port.rsplit(":", 1) if http_ip_port else []
        self._init_timeout_seconds = init_timeout_seconds or 3600
        self._run_timeout_seconds = run_timeout_seconds or 9999999
        self._use_metric, self._use_ps_gpu = use_metric, use_ps_gpu
        self._prefix, self._iface = job_id() or "", variable(INTERFACE) or ""
        self._http_server = None

    @property
    def node(self) -> Group:
        return self._new_group("node", "node", [self.rank]) if self._is_mocked else super().node

    def _new_group(self, name: str, key: str, members: Sequence[int]) -> Group:
        if not self._is_mocked or self.rank not in members:
            return super()._new_group(name, key, members)
        alone = Group(name, key, [0], Plan([self.role]), 0, self._connected_context)
        return self._groups.setdefault(key, alone)


class HeterRoleMaker(GeneralRoleMaker):
    """``GeneralRoleMaker`` under the name that Paddle uses for jobs with XPUs."""


def _warn(warning: str | None) -> None:
    if warning:
        warnings.warn(warning, stacklevel=2)


def _meeting(http_ip_port: str, path: str, hdfs_name: str, hdfs_ugi: str) -> str | None:
    if http_ip_port:
        return c10d_url(Endpoint.parse(http_ip_port))
    if hdfs_name:
        from urllib.parse import urlencode

        user = hdfs_ugi.partition(",")[0].strip()  # what follows is a password that HDFS ignores
        root = hdfs_name if "://" in hdfs_name else f"hdfs://{hdfs_name}"
        url = f"{root.rstrip('/')}/{path.lstrip('/')}"
        return f"{url}?{urlencode({'user': user})}" if user else url
    if "://" in path:
        return path
    return os.path.abspath(os.path.expanduser(path)) if path else None
