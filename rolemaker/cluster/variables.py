"""Reading a launcher's variables, and reporting all the bad ones at once."""

from collections.abc import Mapping, Sequence

from rolemaker._util.text import is_count, split_list
from rolemaker.errors import ConfigError
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.plan import Plan, Role, role_name
from rolemaker.settings import variable

MOST_PROCESSES = 1_000_000

_ALIASES = {
    **dict.fromkeys(("ps", "pserver"), Role.SERVER),
    **dict.fromkeys(("trainer", "chief", "master"), Role.WORKER),
    **dict.fromkeys(("heter", "heter_trainer", "heter_worker"), Role.XPU),
}


def our_role(name: str) -> str:
    """Our name for a launcher's role."""
    return _ALIASES.get(name.lower()) or role_name(name)


def c10d_url(endpoint: object) -> str:
    return f"c10d://{endpoint}"


class Variables:
    """One launcher's variables.

    Each getter reads the first of ``names`` that is set, and notes that name in ``evidence`` under
    ``fact``. A bad or missing value gives None, and ``check`` raises for all problems together.
    """

    def __init__(self, env: Mapping[str, str], launcher: str) -> None:
        self._env = env
        self._launcher = launcher
        self._problems: list[str] = []
        self.evidence: dict[str, str] = {}

    def has(self, *names: str) -> bool:
        return any(variable(name, self._env) for name in names)

    def problem(self, text: str) -> None:
        self._problems.append(text)

    def check(self) -> None:
        if self._problems:
            rows = "".join(f"  {problem}\n" for problem in self._problems)
            raise ConfigError(
                f"The variables of {self._launcher} are unusable:\n{rows}"
                "Correct them, or choose another source with ROLEMAKER_LAUNCHER."
            )

    def text(self, fact: str, *names: str, required: bool = False) -> str | None:
        for name in names:
            if value := variable(name, self._env):
                self.evidence[fact] = name
                return value
        if required:
            self.problem(f"{' or '.join(names)} is not set. It gives the {fact}.")
        return None

    def reject(self, fact: str, value: str, reason: object) -> None:
        self.problem(f"{self.evidence[fact]} is {value!r:.80}. {reason}")

    def number(
        self, fact: str, *names: str, low: int = 0, below: int | None = None, required: bool = False
    ) -> int | None:
        value = self.text(fact, *names, required=required)
        high = MOST_PROCESSES if below is None else below - 1
        if value is None:
            return None
        if is_count(value) and low <= int(value) <= high:
            return int(value)
        self.reject(fact, value, f"It must be a whole number from {low} to {high}.")
        return None

    def role(self, *names: str, required: bool = False, among: Sequence[str] = ()) -> str | None:
        """``among`` lists the launcher's own words for the roles that it allows."""
        value = self.text("role", *names, required=required)
        if value and among and value.lower() not in map(str.lower, among):
            self.reject("role", value, f"It must be one of {', '.join(among)}.")
            return None
        try:
            return our_role(value) if value else None
        except ConfigError as error:
            self.reject("role", value or "", error)
            return None

    def endpoints(self, fact: str, *names: str, required: bool = False) -> list[str] | None:
        value = self.text(fact, *names, required=required)
        if value is None:
            return None
        try:
            items = split_list(value)
            return list(filter(None, Plan([Role.WORKER] * len(items), items).endpoints))
        except ConfigError as error:
            self.reject(fact, value, error if items else "List at least one host:port.")
            return None

    def endpoint(self, fact: str, *names: str, required: bool = False) -> str | None:
        listed = self.endpoints(fact, *names, required=required)
        return listed[0] if listed else None

    def address(self, fact: str, host: str, port: str, required: bool = False) -> Endpoint | None:
        """An endpoint from two variables: one for the host, and one for the port."""
        number = self.number(f"port of the {fact}", port, below=65536, required=required)
        value = self.text(fact, host, required=required)
        try:
            name = value and Endpoint.parse(value, need_port=False).host
        except ConfigError as error:
            self.reject(fact, value or "", error)
            return None
        return Endpoint(name, number) if name and number is not None else None
