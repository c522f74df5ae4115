"""Paddle's way to state roles: a ``generate_role()`` that sets fields such as ``_role``.

Until a field is set, it shows what ``assign()`` gave. The queries answer from the fields, and the
plan follows them until the processes have met.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from rolemaker._util.wording import counted
from rolemaker.collectives.group import Group
from rolemaker.errors import ConfigError
from rolemaker.makers.maker import RoleMaker
from rolemaker.roles.plan import Plan, Role, role_name
from rolemaker.settings import Settings

_NODE_TYPES: dict[str, int] = {Role.SERVER: 0, Role.WORKER: 1, Role.XPU: 2}
LISTS = {  # in the world's order
    Role.WORKER: "_worker_endpoints",
    Role.SERVER: "_server_endpoints",
    Role.XPU: "_xpu_endpoints",
    Role.COORDINATOR: "_coordinator_endpoints",
}
_ROLE_FIELDS = ("_role", "_node_type", "_current_id", "_trainers_num", *LISTS.values())


class Field:
    """A field whose value is worked out on demand, unless it has been set."""

    def __init__(self, read: Callable[[Any], Any], doc: str | None = None) -> None:
        self._read, self.__doc__ = read, doc

    def __get__(self, maker: object, owner: object = None) -> Any:
        return self if maker is None else self._read(maker)


class _RoleField:
    """A field that shapes the plan. ``blank`` is its value in Paddle before ``generate_role``."""

    def __init__(self, read: Callable[[Plan, int], Any], blank: object) -> None:
        self.read, self.blank = read, blank

    def __set_name__(self, owner: object, name: str) -> None:
        self._name = name

    def __get__(self, maker: "PaddleFields | None", owner: object = None) -> Any:
        if maker is None:
            return self
        stated = vars(maker)
        if self._name not in stated and not maker._is_stating:
            maker._fill_fields()
        if self._name in stated:
            return stated[self._name]
        known = maker._assignment or maker._assigned_plan
        value = self.read(*known) if known else copy.copy(self.blank)
        if maker._is_stating and isinstance(value, list) and not maker._context:
            stated[self._name] = value  # the subclass may append to it
        return value

    def __set__(self, maker: "PaddleFields", value: object) -> None:
        vars(maker)[self._name] = value
        maker._forget_plan()


def _listed(role: str) -> _RoleField:
    def read(plan: Plan, _: int) -> list[str]:
        return list(filter(None, (plan.endpoints[rank] for rank in plan.ranks(role))))

    return _RoleField(read, [])


def _stating(method: Callable[..., Any], is_generate_role: bool) -> Callable[..., Any]:
    """Wrap a subclass's ``__init__`` or ``generate_role``, in which it states the fields."""

    @functools.wraps(method)
    def wrapper(maker: "PaddleFields", *arguments: Any, **keywords: Any) -> Any:
        with vars(maker).get("_life") or contextlib.nullcontext():
            is_outermost, had_stated = not maker._is_stating, maker._has_stated
            maker._is_stating = True
            try:
                result = method(maker, *arguments, **keywords)
                maker._has_stated |= is_generate_role
                if is_outermost and "_settings" not in vars(maker):  # Paddle needs no super call
                    RoleMaker.__init__(maker, Settings.read())
                if is_outermost and maker._has_stated and not had_stated:
                    maker._take_up_fields()
            finally:
                maker._is_stating = not is_outermost
        return result

    return wrapper


class PaddleFields(RoleMaker):
    """The fields that state roles, and the plan that they give."""

    _role = _RoleField(lambda plan, rank: plan.roles[rank], None)
    _node_type = _RoleField(lambda plan, rank: _NODE_TYPES.get(plan.roles[rank]), None)
    _current_id = _RoleField(lambda plan, rank: plan.role_rank(rank), -1)
    _trainers_num = _RoleField(lambda plan, _: len(plan.ranks(Role.WORKER)), None)
    _worker_endpoints, _server_endpoints = _listed(Role.WORKER), _listed(Role.SERVER)
    _xpu_endpoints, _coordinator_endpoints = _listed(Role.XPU), _listed(Role.COORDINATOR)
    _role_is_generated: Any = Field(
        lambda self: self._has_stated if self._own_generate_role else bool(self._assigned_plan)
    )

    _own_generate_role = ""  # the name of that method, in a subclass that has one
    _has_mpis_ranks = False  # so each process need only state its own role
    _is_stating = _has_stated = _is_regrouped = False
    _assigned_plan: tuple[Plan, int] | None = None  # what the class's own ``assign()`` gave

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in ("_generate_role", "generate_role"):  # a subclass's own may call the other
            if not _is_ours(method := getattr(cls, name, PaddleFields.generate_role)):
                cls._own_generate_role = name
                setattr(cls, name, _stating(method, is_generate_role=True))
        if cls._own_generate_role and not _is_ours(cls.__init__):
            cls.__init__ = _stating(cls.__init__, is_generate_role=False)  # type: ignore[method-assign]

    def __init__(self, settings: Settings) -> None:
        if not (self._own_generate_role or self._has_assign):
            raise TypeError(
                f"{type(self).__name__} is abstract. Give it an assign() that returns "
                "(Plan(roles), rank) or, as in Paddle, a generate_role() that sets _role, "
                "_current_id, _worker_endpoints and _server_endpoints."
            )
        super().__init__(settings)

    @property
    def _has_assign(self) -> bool:
        return type(self).assign is not PaddleFields.assign

    # Generating

    def generate_role(self) -> None:
        """Work out the roles, unless done. Any query does this on demand."""
        if self._has_assign:
            self._generated()
        self._fill_fields()
        self._role_is_generated = True

    def _stated_fields(self) -> dict[str, Any]:
        """The fields that have been set to something other than their blank values."""
        blank = {name: vars(PaddleFields)[name].blank for name in _ROLE_FIELDS}
        return {k: v for k, v in vars(self).items() if k in blank and v != blank[k]}

    def _run_own_generate_role(self) -> None:
        if self._own_generate_role and not self._has_stated:
            with vars(self).get("_life") or contextlib.nullcontext():
                if not (self._is_stating or self._has_stated):
                    getattr(self, self._own_generate_role)()

    def _fill_fields(self) -> None:
        """Generate as far as the queries need, which is less than a plan does."""
        self._run_own_generate_role()
        if self._assignment or self._assigned_plan or not self._has_assign:
            return
        if not (self._own_generate_role and {"_role", "_node_type"} & self._stated_fields().keys()):
            self._generated()

    def _generated(self) -> tuple[Plan, int]:
        self._run_own_generate_role()
        return super()._generated()

    def _forget_plan(self) -> None:
        if self._assignment and not self._context:
            self._assignment, self._groups = None, {}

    def _take_up_fields(self) -> None:
        """After the subclass's ``generate_role``. A collective, if the processes have met."""
        self._forget_plan()
        if self._has_mpis_ranks:
            self.connect()
        if self._is_connected and self.world.size == self.size:
            limit = self._settings.join_timeout
            roles = self.world.all_gather(self._stated_role(), timeout=limit)
            if tuple(roles) != self.plan.roles:
                # The subclass may hold a communicator of the earlier groups, so they stay open.
                self._groups = {f"earlier {key}": group for key, group in self._groups.items()}
                self._is_regrouped = True
                self._adopt_plan(
                    self._connected_context(), Plan(roles, self.plan.endpoints), self.rank
                )

    def _new_group(self, name: str, key: str, members: Sequence[int]) -> Group:
        unused_key = f"stated {key}" if self._is_regrouped else key
        return self._groups.setdefault(key, super()._new_group(name, unused_key, members))

    # The plan

    def _checked_assignment(self) -> tuple[Plan, int]:
        is_replaced = self._has_stated and {"_role", "_node_type"} & self._stated_fields().keys()
        if (
            self._has_assign
            and not self._assigned_plan
            and (self._has_mpis_ranks or not is_replaced)
        ):
            self._assigned_plan = super()._checked_assignment()
            for name in (vars(self).keys() - self._stated_fields().keys()) & set(_ROLE_FIELDS):
                del vars(self)[name]  # Paddle's generate_role would have filled it in
        if self._assigned_plan and (
            self._context or not self._fields_differ_from(*self._assigned_plan)
        ):
            return self._assigned_plan
        return PaddleFields.assign(self)

    def _fields_differ_from(self, plan: Plan, rank: int) -> bool:
        fields = vars(PaddleFields)
        stated = vars(self).keys() & _ROLE_FIELDS
        return any(vars(self)[name] != fields[name].read(plan, rank) for name in stated)

    def assign(self) -> tuple[Plan, int]:
        """The job's plan, and this process's rank in it. By default, what the fields state."""
        role, index = self._stated_role(), self._answer_to("role_id")
        count = self._answer_to("worker_num")
        listed = {name: getattr(self, field) for name, field in LISTS.items()}
        listed[Role.WORKER] = self._answer_to("get_trainer_endpoints") or [None] * count
        listed[Role.SERVER] = self._answer_to("get_pserver_endpoints") or []
        if count != len(listed[Role.WORKER]):
            raise ConfigError(
                f"{type(self).__name__} counts {counted('worker', count)}, but lists "
                f"{len(listed[Role.WORKER])}. Make _trainers_num and _worker_endpoints agree."
            )
        plan = Plan(
            [name for name, endpoints in listed.items() for _ in endpoints],
            [endpoint for endpoints in listed.values() for endpoint in endpoints],
        )
        if index not in range(len(plan.ranks(role))):
            raise ConfigError(
                f"{type(self).__name__} says that it is {role} {index!r}, but the job has "
                f"{plan.summary()}. Set _current_id to its index in {LISTS.get(role, 'a list')}."
            )
        return plan, plan.ranks(role)[index]

    def _answer_to(self, query: str) -> Any:
        """By the underscored name, which reaches a subclass's override of either spelling."""
        answer = getattr(self, f"_{query}")
        return answer() if callable(answer) else answer  # in Paddle, _worker_num may be a number

    def _stated_role(self) -> str:
        queries = {Role.SERVER: "is_server", Role.XPU: "is_heter_worker", Role.WORKER: "is_worker"}
        for role, query in queries.items():
            if self._answer_to(query):
                return role
        if self._role_in_fields() in (None, *queries):
            raise ConfigError(
                f"{type(self).__name__}.generate_role() gave this process no role. Set _role to "
                "Role.WORKER or Role.SERVER, or override is_worker() and is_server()."
            )
        return role_name(self._role)

    def _role_in_fields(self) -> str | None:
        self._fill_fields()
        stated = self._stated_fields()
        if "_node_type" in stated and "_role" not in stated:
            return next((k for k, v in _NODE_TYPES.items() if v == stated["_node_type"]), None)
        return None if self._role is None else role_name(self._role)


def _is_ours(method: object) -> bool:
    return getattr(method, "__module__", "").startswith("rolemaker.makers.")
