"""Paddle's way to state roles: fields such as ``_role``, which a subclass's ``generate_role`` sets.

A field that has not been set reads as whatever the built-in ``assign()`` gave. Queries such as
``is_worker()`` answer from the fields. Until the processes have connected, setting a field also
changes the plan. A subclass that defines ``assign()`` itself uses rolemaker's way instead, and its
fields decide nothing.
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

LISTS: dict[str, str] = {  # in the world's order
    Role.WORKER: "_worker_endpoints",
    Role.SERVER: "_server_endpoints",
    Role.XPU: "_xpu_endpoints",
    Role.COORDINATOR: "_coordinator_endpoints",
}
_NODE_TYPES: dict[str, int] = {Role.SERVER: 0, Role.WORKER: 1, Role.XPU: 2}
_ROLE_QUERIES = {Role.SERVER: "is_server", Role.XPU: "is_heter_worker", Role.WORKER: "is_worker"}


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
        _ROLE_FIELDS[name] = self

    def __get__(self, maker: "PaddleFields | None", owner: object = None) -> Any:
        if maker is None:
            return self
        maker._take_up_changed_lists()
        if self._name in vars(maker):
            return vars(maker)[self._name]
        if maker._is_stating and not (maker._has_called_base or maker._given_plan):
            value = copy.copy(self.blank)
        else:
            value = maker._field_value(self._name)
        # The caller may change the list in place. Keep it with a copy, to notice that later.
        if isinstance(value, list) and self._name not in vars(maker):
            shown = vars(maker).setdefault("_shown_lists", {})
            if self._name not in shown or shown[self._name][0] != value:
                shown[self._name] = value, list(value)
            return shown[self._name][0]
        return value

    def __set__(self, maker: "PaddleFields", value: object) -> None:
        vars(maker)[self._name] = value
        vars(maker).get("_shown_lists", {}).pop(self._name, None)
        maker._forget_plan()


_ROLE_FIELDS: dict[str, _RoleField] = {}


def _listed(role: str) -> _RoleField:
    def read(plan: Plan, _: int) -> list[str]:
        return list(filter(None, (plan.endpoints[rank] for rank in plan.ranks(role))))

    return _RoleField(read, [])


def is_ours(method: object) -> bool:
    """Whether a method is rolemaker's own, and not a subclass's override."""
    return getattr(method, "__module__", "").startswith("rolemaker.makers.")


def _stating(method: Callable[..., Any], is_generate_role: bool) -> Callable[..., Any]:
    """Wrap a subclass's ``__init__`` or ``generate_role``, to know when it is setting fields."""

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
                    maker._regroup()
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
    _is_collective = False

    # What kind of class this is
    _has_assign = _has_own_assign = False
    _own_generate_role = ""  # "generate_role" or "_generate_role", if a subclass overrides one
    _has_mpis_ranks = False  # MPI gives the ranks, so each process need only state its role

    # How far generating the roles has come
    _given_plan: tuple[Plan, int] | None = None  # from the arguments of a user-defined maker
    _assigned_plan: tuple[Plan, int] | None = None  # what ``assign()`` gave
    _is_stating = _has_stated = _has_called_base = _is_regrouped = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._has_assign = cls.assign is not PaddleFields.assign
        cls._has_own_assign = not is_ours(cls.assign)
        if not cls._has_own_assign:
            for name in ("_generate_role", "generate_role"):
                if not is_ours(method := getattr(cls, name, PaddleFields.generate_role)):
                    cls._own_generate_role = name
                    setattr(cls, name, _stating(method, is_generate_role=True))
        if cls._own_generate_role and not is_ours(cls.__init__):
            cls.__init__ = _stating(cls.__init__, is_generate_role=False)  # type: ignore[method-assign]

    def __init__(self, settings: Settings) -> None:
        if not (self._own_generate_role or self._has_assign):
            raise TypeError(
                f"{type(self).__name__} is abstract. Give it an assign() that returns "
                "(Plan(roles), rank) or, as in Paddle, a generate_role() that sets _role, "
                "_current_id, _worker_endpoints and _server_endpoints."
            )
        super().__init__(settings)

    # The fields

    def _field_value(self, name: str) -> Any:
        """A field's value. As with any query, the roles are generated first if need be."""
        self._fill_fields()
        if name in vars(self) and not self._has_own_assign:
            return vars(self)[name]
        known, field = self._known_plan, _ROLE_FIELDS[name]
        return field.read(*known) if known else copy.copy(field.blank)

    @property
    def _known_plan(self) -> tuple[Plan, int] | None:
        return self._assignment or self._assigned_plan or self._given_plan

    def _stated_fields(self) -> dict[str, Any]:
        """The fields that have been set to something other than their blank values."""
        fields = {} if self._has_own_assign else _ROLE_FIELDS
        return {k: v for k, v in vars(self).items() if k in fields and v != fields[k].blank}

    def _take_up_changed_lists(self) -> None:
        """Treat a list that the caller has changed in place as if its field had been set."""
        for name, (shown, as_it_was) in list(vars(self).get("_shown_lists", {}).items()):
            if shown != as_it_was:
                setattr(self, name, shown)

    def _role_in_fields(self) -> str | None:
        role, stated = self._field_value("_role"), self._stated_fields()
        if "_node_type" in stated and "_role" not in stated:
            return next((k for k, v in _NODE_TYPES.items() if v == stated["_node_type"]), None)
        if role is None:
            return Role.WORKER if self._is_collective else None
        return role_name(role)

    # Generating

    def generate_role(self) -> None:
        """Work out the roles, unless done. Any query does this on demand."""
        self._run_own_generate_role()
        self._has_called_base = True
        if self._has_assign and not self._assigned_plan:
            self._generated()
        self._role_is_generated = True

    def _run_own_generate_role(self) -> None:
        if self._own_generate_role and not self._has_stated:
            with vars(self).get("_life") or contextlib.nullcontext():
                if not (self._is_stating or self._has_stated):
                    getattr(self, self._own_generate_role)()
        self._take_up_changed_lists()

    @property
    def _needs_assign(self) -> bool:
        """Whether ``assign()`` has yet to run, and no subclass's ``generate_role`` replaces it."""
        if self._assigned_plan or not self._has_assign:
            return False
        is_replaced = self._own_generate_role and not self._has_called_base
        return self._has_mpis_ranks or not (is_replaced and self._stated_fields())

    def _fill_fields(self) -> None:
        """Generate just enough for the queries, which can do without a complete plan."""
        self._run_own_generate_role()
        if self._needs_assign:
            self._generated()

    def _generated(self) -> tuple[Plan, int]:
        self._run_own_generate_role()
        return super()._generated()

    # The plan

    def _checked_assignment(self) -> tuple[Plan, int]:
        if self._needs_assign or self._has_own_assign:
            self._assigned_plan = assigned = super()._checked_assignment()
            is_generating = self._has_called_base or not self._own_generate_role
            if is_generating and not (self._given_plan or self._has_own_assign):
                for name, field in _ROLE_FIELDS.items():  # as Paddle's generate_role sets them
                    if field.read(*assigned) != field.blank:
                        vars(self).pop(name, None)
        if known := self._assigned_plan:
            stated = self._stated_fields().items()
            if self._context or all(v == _ROLE_FIELDS[k].read(*known) for k, v in stated):
                return known
        return PaddleFields.assign(self)

    def _forget_plan(self) -> None:
        if self._assignment and not (self._context or self._has_own_assign):
            self._assignment, self._groups = None, {}

    def assign(self) -> tuple[Plan, int]:
        """The job's plan, and this process's rank in it. By default, what the fields state."""
        role, index = self._stated_role(), self._answer_to("role_id")
        count = self._answer_to("worker_num")
        listed = {name: self._field_value(field) for name, field in LISTS.items()}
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
        """Call a query by its underscored name, which reaches an override of either spelling."""
        answer = getattr(self, f"_{query}")
        return answer() if callable(answer) else answer  # in Paddle, _worker_num may be a number

    def _stated_role(self) -> str:
        for role, query in _ROLE_QUERIES.items():
            if self._answer_to(query):
                return role
        other = self._role_in_fields()
        if other is None or other in _ROLE_QUERIES:
            raise ConfigError(
                f"{type(self).__name__}.generate_role() gave this process no role. Set _role to "
                "Role.WORKER or Role.SERVER, or override is_worker() and is_server()."
            )
        return other

    def _regroup(self) -> None:
        """Run after a subclass's ``generate_role``. Connected processes exchange the roles that
        they now state, and rebuild the groups if those differ from the plan."""
        if self._has_called_base and not {"_role", "_node_type"} & self._stated_fields().keys():
            return  # it set no role, and other processes may run a class that never gets here
        if self._has_mpis_ranks:
            self.connect()
        if self._is_connected and self.world.size == self.size:
            limit = self._settings.join_timeout
            roles = self.world.all_gather(self._stated_role(), timeout=limit, name="generate_role")
            if tuple(roles) != self.plan.roles:
                # The subclass may hold a communicator of the earlier groups, so they stay open.
                self._groups = {f"earlier {key}": group for key, group in self._groups.items()}
                self._is_regrouped, plan = True, Plan(roles, self.plan.endpoints)
                self._adopt_plan(self._connected_context(), plan, self.rank)

    def _new_group(self, name: str, key: str, members: Sequence[int]) -> Group:
        unused_key = f"stated {key}" if self._is_regrouped else key
        return self._groups.setdefault(key, super()._new_group(name, unused_key, members))
