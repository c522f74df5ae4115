import pytest

from rolemaker import ConfigError, Plan, Role
from rolemaker.roles.endpoint import Endpoint
from rolemaker.roles.layout import Layout, Place
from rolemaker.roles.roster import Roster


def initials(spec, hosts, programs=None):
    places = [Place(*pair) for pair in zip(hosts, programs or [0] * len(hosts), strict=True)]
    return "".join(role[0] for role in Layout.parse(spec).plan(places).roles)


@pytest.mark.parametrize(
    ("spec", "hosts", "expected"),
    [
        (None, "aaa", "www"),
        ("symmetric", "aabb", "swsw"),
        ("symmetric", "a", "w"),
        ("server:2,worker:*", "aaaaa", "sswww"),
        ({"server": 2, "worker": "*"}, "aaaaa", "sswww"),
        ("\ufeff ' Server : 2 , WORKER:*, '\r\n", "aaaaa", "sswww"),
        ({"server": "2", "worker": 3}, "aaaaa", "sswww"),
        ("server:1,worker:*,evaluator:1,logger:1", "aaaaa", "swwel"),
        ("server:0,worker:*", "aa", "ww"),
        ("server:1/node,worker:*", "ababb", "sswww"),
        ("worker:*,server:1/node", "aabbb", "wswws"),
        ("app:1,observer:1,gpu:1,worker2:*", "aaaa", "aogw"),
        (lambda rank, size: "server" if rank == size - 1 else 1, "aaa", "wws"),
    ],
)
def test_layouts(spec, hosts, expected):
    assert initials(spec, hosts) == expected


def test_roles_by_program():
    assert initials("app:server,worker", "aaa", [0, 1, 1]) == "sww"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("symmetric", "'server:1,worker:\\*'"),
        ("workers:*", "Write 'worker'"),
        ("wroker:*", "Write 'worker'"),
        ("sever:1,worker:*", "Write 'server'"),
        ("world:*", "built-in group"),
        ("server:3,worker:*", "at least 4"),
        ("server:1,worker:1", "needs 2 processes, but the job has 3"),
        ("server:*,worker:*", "two '\\*'"),
        ("worker:1,worker:*", "twice"),
        ("worker:-1", "whole number"),
        ({"worker": 3.0}, "whole number"),
        ({"worker": True}, "whole number"),
        ("worker:99999999999999999999999", "whole number"),
        ("chief:1,server:1/node", "does not fit the host of rank 0"),
        ("app:server,worker", "launcher started 1"),
        ("symetric", "is not a layout"),
        (7, "is not a layout"),
        ({}, "empty"),
        (lambda rank, size: None, "None is not a role"),
    ],
)
def test_bad_layouts_name_the_cause(spec, message):
    with pytest.raises(ConfigError, match=message):
        initials(spec, "abb")


def test_a_plan_is_frozen_comparable_data():
    plan = Plan([2, "Worker", Role.WORKER], ["a:1", None, "[::1]:2"])
    assert plan == Plan(["server", "worker", "worker"], [" a:1\r", None, "[::1]:2"])
    assert (plan.ranks(1), plan.role_rank(2)) == ((1, 2), 1)
    assert plan.counts == {"server": 1, "worker": 2}
    assert str(plan).splitlines()[1].split() == ["0", "server", "0", "a:1"]
    with pytest.raises(AttributeError):
        plan.roles = ()
    with pytest.raises(ConfigError, match="listed twice"):
        Plan([1, 1], ["localhost:1", "127.0.0.1:1"])
    with pytest.raises(ConfigError, match="2 roles but 1 endpoint"):
        Plan([1, 1], ["a:1"])


def test_endpoints():
    assert str(Endpoint.parse("[::1]:7100")) == "[::1]:7100"
    assert Endpoint.parse("::1", need_port=False) == ("::1", None)
    for text in ("host:70000", "host:", ":1", "a b:1", "x", "1:2:3"):
        with pytest.raises(ConfigError, match=repr(text)):
            Endpoint.parse(text)


def test_runs_of_ranks_are_folded():
    roster = Roster(["a"] * 32 + ["b"] * 32, Plan(["server"] * 2 + ["worker"] * 62))
    assert roster.name(4) == "worker 2 (rank 4, host a)"
    assert roster.name(*range(2, 64)) == "workers 0-61 (ranks 2-63; hosts a, b)"
    assert roster.roles([0, 3, 5]) == "server 0 and workers 1, 3"
    assert len(roster.table({rank: str(rank) for rank in range(64)}).splitlines()) == 13
