"""Layouts: rules that hand roles to ranks."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from rolemaker._util.text import clean, is_count, split_list
from rolemaker._util.wording import counted
from rolemaker.errors import ConfigError
from rolemaker.roles.plan import Plan, Role, role_name

LayoutSpec = str | Mapping[str, int | str] | Callable[[int, int], str] | None

_FORMS = (
    "Write 'symmetric', 'server:2,worker:*', 'server:1/node,worker:*' or 'app:server,worker', "
    "or pass a dict of counts or a function (rank, size) -> role."
)


class Place(NamedTuple):
    """Where a rank runs: a key for its host, and the index of its program in ``mpirun``."""

    host: object = 0
    program: int = 0


class Layout(NamedTuple):
    """A parsed layout: its text, the roles it asks for, and its rule."""

    text: str
    roles: tuple[str, ...]
    rule: Callable[[Sequence[Place]], Sequence[str]]
    needs_places: bool = False  # otherwise the size is enough

    @classmethod
    def parse(cls, spec: LayoutSpec) -> "Layout":
        if callable(spec):
            return _by_function(spec)
        if isinstance(spec, Mapping):
            return _by_counts(list(spec.items()))
        if spec is not None and not isinstance(spec, str):
            raise ConfigError(f"{spec!r} is not a layout. {_FORMS}")
        text = clean(spec or "").lower() or "worker:*"
        if text == "symmetric":
            return cls(text, (Role.SERVER, Role.WORKER), _symmetric)
        entries = [[part.strip() for part in item.split(":")] for item in split_list(text)]
        if entries and entries[0][0] == "app" and _names_programs(entries):
            return _by_program([entry[-1] for entry in entries])
        if any(len(entry) != 2 for entry in entries):
            raise ConfigError(f"{spec!r} is not a layout. {_FORMS}")
        return _by_counts([(role, count) for role, count in entries])

    def plan(self, places: Sequence[Place]) -> Plan:
        """The roles of ranks that run at ``places``."""
        return Plan(self.rule(places))


def _symmetric(places: Sequence[Place]) -> list[str]:
    size = len(places)
    if size == 1:
        return [Role.WORKER]
    if size % 2:
        raise ConfigError(
            f"The symmetric layout needs an even number of processes, but there are {size}. "
            f"Start {size - 1} or {size + 1}, or use the layout 'server:{size // 2},worker:*' "
            "with init() or MPIRoleMaker."
        )
    return [Role.SERVER, Role.WORKER] * (size // 2)


def _by_function(function: Callable[[int, int], str]) -> Layout:
    def rule(places: Sequence[Place]) -> list[str]:
        return [function(rank, len(places)) for rank in range(len(places))]

    return Layout(f"function {getattr(function, '__name__', type(function).__name__)}", (), rule)


def _names_programs(entries: list[list[str]]) -> bool:
    """Tell ``app:server,worker`` from counts for a role that is called ``app``."""
    first, *rest = entries
    return len(first) == 2 and first[1][:1].isalpha() and all(len(entry) == 1 for entry in rest)


def _by_program(names: list[str]) -> Layout:
    roles = tuple(map(role_name, names))
    text = "app:" + ",".join(roles)

    def rule(places: Sequence[Place]) -> list[str]:
        programs = max(place.program for place in places) + 1
        if programs != len(roles):
            raise ConfigError(
                f"The layout {text!r} names {counted('program', len(roles))}, but the launcher "
                f"started {programs}. Give one role for each, as for "
                "'mpirun -n 2 python a.py : -n 6 python b.py'."
            )
        return [roles[place.program] for place in places]

    return Layout(text, roles, rule, needs_places=True)


class _Share(NamedTuple):
    role: str
    number: int | None  # None: the rest
    per_host: bool = False

    @classmethod
    def parse(cls, role: object, amount: object) -> "_Share":
        text = "".join(clean(str(amount)).lower().split())
        if text == "*":
            return cls(role_name(role), None)
        digits = text.removesuffix("/node")
        if not isinstance(amount, str | Integral) or not is_count(digits):
            raise ConfigError(
                f"The layout gives {role!r} the count {amount!r}. Write a whole number, "
                "a number for each host such as '1/node', or '*' for the rest."
            )
        return cls(role_name(role), int(digits), digits != text)

    def __str__(self) -> str:
        amount = "*" if self.number is None else self.number
        return f"{self.role}:{amount}{'/node' if self.per_host else ''}"


def _by_counts(entries: Sequence[tuple[object, object]]) -> Layout:
    shares = [_Share.parse(role, amount) for role, amount in entries]
    text = ",".join(map(str, shares))
    if not shares:
        raise ConfigError(f"The layout is empty. {_FORMS}")
    if len({share.role for share in shares}) < len(shares):
        raise ConfigError(f"The layout {text!r} names a role twice. Give each role one count.")
    if sum(share.number is None for share in shares) > 1:
        raise ConfigError(f"The layout {text!r} has two '*'. Give all roles but one a number.")
    roles = tuple(share.role for share in shares if share.number != 0)
    needs_places = any(share.per_host for share in shares)
    return Layout(text, roles, lambda places: _hand_out(text, shares, places), needs_places)


def _hand_out(text: str, shares: list[_Share], places: Sequence[Place]) -> list[str]:
    """Shares before the ``*`` take the first free ranks, and those after it the last."""
    size = len(places)
    hosts: dict[object, list[int]] = {}
    for rank, place in enumerate(places):
        hosts.setdefault(place.host, []).append(rank)
    star = next((at for at, share in enumerate(shares) if share.number is None), len(shares))
    has_rest = star < len(shares)
    needed = sum((share.number or 0) * (len(hosts) if share.per_host else 1) for share in shares)
    fits = needed < size if has_rest else needed == size
    if not fits:
        raise ConfigError(
            f"The layout {text!r} needs {f'at least {needed + 1}' if has_rest else needed} "
            f"processes, but the job has {size}. Start that many, or change the counts "
            "('*' takes the rest)."
        )
    roles = [""] * size
    for direction, side in ((1, shares[:star]), (-1, shares[:star:-1])):
        for share in side:
            for pool in hosts.values() if share.per_host else [range(size)]:
                chosen = [rank for rank in pool[::direction] if not roles[rank]][: share.number]
                if len(chosen) != share.number:
                    raise ConfigError(
                        f"The layout {text!r} does not fit the host of rank {pool[0]}, which has "
                        f"only {len(chosen)} left for '{share}'. Start more processes there."
                    )
                for rank in chosen:
                    roles[rank] = share.role
    return [role or shares[star].role for role in roles]
