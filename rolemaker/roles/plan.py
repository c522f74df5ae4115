"""Who has which role: frozen data, with no I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Final

from rolemaker._util.text import clean
from rolemaker._util.wording import counted, table
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint


class Role:
    """The names of the usual roles. Any other name is a role too."""

    WORKER: Final = "worker"
    SERVER: Final = "server"
    XPU: Final = "xpu"
    # The further names of paddle.distributed.fleet
    HETER_WORKER: Final = XPU
    COORDINATOR: Final = "coordinator"
    ALL: Final = "all"


_PADDLE_NUMBERS = {1: Role.WORKER, 2: Role.SERVER, 3: Role.XPU, 5: Role.COORDINATOR}
_NAME = r"[^\W\d][\w.-]*"
_GROUP_NAMES = ("all", "world", "node")


def role_name(role: object) -> str:
    """The clean name of a role given as text or as Paddle's number."""
    if type(role) is int and role in _PADDLE_NUMBERS:
        return _PADDLE_NUMBERS[role]
    if not isinstance(role, str):
        raise ConfigError(f"{role!r} is not a role. Give a name such as 'worker' or 'server'.")
    return _checked_name(role)


def is_mere_label(role: object) -> bool:
    """Whether this is text that cannot have been meant as a role, such as ``node3:``."""
    name = clean(role).lower() if isinstance(role, str) else None
    return name is not None and (name in _GROUP_NAMES or not re.fullmatch(_NAME, name))


@lru_cache(maxsize=256)
def _checked_name(role: str) -> str:
    name = clean(role).lower()
    if not re.fullmatch(_NAME, name):
        raise ConfigError(
            f"{role!r} is not a role name. Start with a letter, then use letters, digits, "
            "'_', '.' or '-'."
        )
    if name in _GROUP_NAMES:
        raise ConfigError(f"{role!r} names a built-in group. Give the role another name.")
    for usual in (Role.WORKER, Role.SERVER):
        if _is_slip(name, usual):
            raise ConfigError(f"{role!r} looks like a slip. Write {usual!r}, or a distinct name.")
    if name == "xpus":
        raise ConfigError(f"{role!r} looks like a slip. Write 'xpu', or a distinct name.")
    return name


def _is_slip(name: str, usual: str) -> bool:
    """Whether ``name`` looks like a typo of ``usual``: one letter added, dropped, changed or moved.
    A name that ends in a digit, such as ``worker2``, does not count."""

    def variants(word: str) -> set[str]:
        return {word, *(word[:at] + word[at + 1 :] for at in range(len(word)))}

    return name != usual and not name[-1].isdigit() and bool(variants(name) & variants(usual))


@dataclass(frozen=True, init=False)
class Plan:
    """One role for each rank and, where known, one ``host:port`` endpoint."""

    roles: tuple[str, ...]
    endpoints: tuple[str | None, ...]

    def __init__(
        self, roles: Iterable[str | int], endpoints: Iterable[str | None] | None = None
    ) -> None:
        names = () if isinstance(roles, str) else tuple(map(role_name, roles))
        if not names:
            raise ConfigError("A plan needs a role for each rank, such as ['server', 'worker'].")
        addresses = (None,) * len(names) if endpoints is None else _distinct(endpoints)
        if len(addresses) != len(names):
            raise ConfigError(
                f"The plan has {counted('role', len(names))} but "
                f"{counted('endpoint', len(addresses))}. Give one of each for every rank."
            )
        object.__setattr__(self, "roles", names)
        object.__setattr__(self, "endpoints", addresses)

    @property
    def size(self) -> int:
        """The number of processes."""
        return len(self.roles)

    @property
    def counts(self) -> dict[str, int]:
        """How many processes have each role."""
        return {role: len(ranks) for role, ranks in self._ranks.items()}

    def ranks(self, role: str | int) -> tuple[int, ...]:
        """The world ranks that have ``role``, in order."""
        return self._ranks.get(role_name(role), ())

    def role_rank(self, rank: int) -> int:
        """The index of a world rank within its role."""
        return self._role_ranks[rank]

    def summary(self) -> str:
        """The counts in words: ``2 servers, 6 workers``."""
        return ", ".join(counted(role, count) for role, count in self.counts.items())

    def __str__(self) -> str:
        rows = [("rank", "role", "endpoint" if any(self.endpoints) else "")]
        for rank, (role, endpoint) in enumerate(zip(self.roles, self.endpoints, strict=True)):
            rows.append((str(rank), f"{role} {self.role_rank(rank)}", endpoint or ""))
        return table(rows, indent="")

    @cached_property
    def _ranks(self) -> dict[str, tuple[int, ...]]:
        by_role: dict[str, list[int]] = {}
        for rank, role in enumerate(self.roles):
            by_role.setdefault(role, []).append(rank)
        return {role: tuple(ranks) for role, ranks in by_role.items()}

    @cached_property
    def _role_ranks(self) -> dict[int, int]:
        return {rank: at for ranks in self._ranks.values() for at, rank in enumerate(ranks)}


def _distinct(endpoints: Iterable[str | None]) -> tuple[str | None, ...]:
    parsed = [None if text is None else Endpoint.parse(str(text)) for text in endpoints]
    seen: set[Endpoint] = set()
    for endpoint in filter(None, parsed):
        address = endpoint.canonical()
        if address in seen:
            raise ConfigError(f"The endpoint {endpoint} is listed twice. Give each its own port.")
        seen.add(address)
    return tuple(endpoint and str(endpoint) for endpoint in parsed)
