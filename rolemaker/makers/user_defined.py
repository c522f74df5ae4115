"""Role makers whose roles are given as arguments."""

from numbers import Integral
from typing import TYPE_CHECKING

from rolemaker.errors import ConfigError
from rolemaker.makers.base import RoleMakerBase
from rolemaker.roles.plan import Plan, Role, role_name

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rolemaker.makers.options import BaseOptions


class UserDefinedRoleMaker(RoleMakerBase):
    """One of ``worker_num`` workers, or one of the servers. Workers come first in the world."""

    def __init__(
        self,
        current_id: int = 0,
        role: str | int = Role.WORKER,
        worker_num: int = 0,
        server_endpoints: list[str] | None = None,
        **options: "Unpack[BaseOptions]",
    ) -> None:
        super().__init__(**options)
        servers = _endpoints("server_endpoints", server_endpoints)
        name = _worker_or_server(role)
        workers = _whole_number("worker_num", worker_num)
        if workers < 1:
            raise ConfigError(f"worker_num is {workers}. A job needs at least 1 worker.")
        roles = [Role.WORKER] * workers + [Role.SERVER] * len(servers)
        plan = Plan(roles, [None] * workers + list(servers))
        self._given_plan: tuple[Plan, int] = plan, _rank_in(plan, name, current_id)

    def assign(self) -> tuple[Plan, int]:
        return self._given_plan


class UserDefinedCollectiveRoleMaker(RoleMakerBase):
    """One worker for each of ``worker_endpoints``."""

    _is_collective = True

    def __init__(
        self,
        current_id: int = 0,
        worker_endpoints: list[str] | None = None,
        **options: "Unpack[BaseOptions]",
    ) -> None:
        super().__init__(**options)
        workers = _endpoints("worker_endpoints", worker_endpoints)
        plan = Plan([Role.WORKER] * len(workers), workers)
        self._given_plan: tuple[Plan, int] = plan, _rank_in(plan, Role.WORKER, current_id)

    def assign(self) -> tuple[Plan, int]:
        return self._given_plan


def _endpoints(name: str, value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{name} is {value!r}. Pass a list of 'host:port' strings.")
    if not value:
        raise ConfigError(f"{name} is empty. List at least one 'host:port'.")
    return value


def _worker_or_server(role: object) -> str:
    try:
        name = role_name(role)
    except ConfigError:
        name = ""
    if name not in (Role.WORKER, Role.SERVER):
        raise TypeError(f"role is {role!r}. Pass Role.WORKER or Role.SERVER.")
    return name


def _whole_number(name: str, value: object) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}. Pass an int.")
    return int(value)


def _rank_in(plan: Plan, role: str, current_id: object) -> int:
    index, ranks = _whole_number("current_id", current_id), plan.ranks(role)
    if not 0 <= index < len(ranks):
        raise ConfigError(f"current_id is {index}. A {role}'s id is from 0 to {len(ranks) - 1}.")
    return ranks[index]
