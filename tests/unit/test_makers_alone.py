import numpy as np
import pytest

import rolemaker
from rolemaker import ConfigError, Plan, Role, UserDefinedCollectiveRoleMaker, UserDefinedRoleMaker

SERVERS = ["127.0.0.1:7001", "127.0.0.1:7002"]


def test_user_defined_queries_need_no_connection():
    maker = UserDefinedRoleMaker(1, Role.SERVER, 3, SERVERS)
    assert (maker.role, maker.role_rank, maker.rank, maker.size) == ("server", 1, 4, 5)
    assert (maker.worker_num(), maker._worker_num(), maker.server_num()) == (3, 3, 2)
    assert maker.worker_index() == maker.server_index() == maker.role_id() == 1
    assert (maker.get_pserver_endpoints(), maker.get_local_endpoint()) == (SERVERS, SERVERS[1])
    assert maker.workers.members == (0, 1, 2)
    assert "role: server, current_id: 1" in maker.to_string()
    assert UserDefinedRoleMaker(0, 1, 3, SERVERS).is_first_worker()
    collective = UserDefinedCollectiveRoleMaker(1, SERVERS)
    assert (collective.is_worker(), collective.is_server()) == (True, False)
    assert collective.get_trainer_endpoints() == SERVERS


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((), TypeError),
        ((0, 1, 2, tuple(SERVERS)), TypeError),
        ((0, 1, 2, [7001]), TypeError),
        (("0", 1, 2, SERVERS), TypeError),
        ((True, 1, 2, SERVERS), TypeError),
        ((0, 3, 2, SERVERS), TypeError),
        ((0, "boss", 2, SERVERS), TypeError),
        ((0, 1, 2.0, SERVERS), TypeError),
        ((0, 1, 2, []), ValueError),
        ((0, 1, 2, SERVERS * 2), ValueError),
        ((0, 1, 2, ["x"]), ValueError),
        ((9, 1, 2, SERVERS), ValueError),
        ((-1, 1, 2, SERVERS), ValueError),
        ((2, 2, 5, SERVERS), ValueError),
        ((0, 1, 0, SERVERS), ValueError),
    ],
)
def test_user_defined_checks(arguments, error):
    with pytest.raises(error):
        UserDefinedRoleMaker(*arguments)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((), TypeError),
        ((0, []), ValueError),
        ((2, SERVERS), ValueError),
        ((0.0, SERVERS), TypeError),
    ],
)
def test_user_defined_collective_checks(arguments, error):
    with pytest.raises(error):
        UserDefinedCollectiveRoleMaker(*arguments)


def test_mock_barrier():
    mock = rolemaker.MockBarrier()
    assert (mock.barrier(), mock.barrier_all()) == (None, None)
    assert (mock.all_reduce(3), mock.all_gather(3)) == (3, [3])


def test_a_subclass_implements_only_assign():
    class Own(rolemaker.RoleMakerBase):
        def assign(self):
            return self.answer

    with pytest.raises(TypeError, match="abstract"):
        rolemaker.RoleMakerBase()
    maker = Own()
    maker.answer = (Plan(["judge"]), 1)
    with pytest.raises(ConfigError, match=r"Own.assign\(\)"):
        maker.generate_role()
    maker.answer = (Plan(["judge"]), 0)
    with maker:
        assert maker.all_gather(maker.role, "judge") == ["judge"]


def test_alone_there_is_one_worker_whatever_the_layout():
    with rolemaker.init("server:2,worker:*") as job:
        assert (job.role, job.size, job.servers.size) == ("worker", 1, 0)
        assert job.workers.all_reduce(np.arange(5000)).tolist() == list(range(5000))
        job.connect()
        job.generate_role()
    job.close()
    assert job.is_first_worker()
    with pytest.raises(rolemaker.RoleMakerError, match="closed"):
        job.world.barrier()
    with pytest.raises(ConfigError, match="Write 'worker'"):
        rolemaker.init("workers:*")


@pytest.mark.parametrize(
    "options",
    [{"timeout": -1}, {"timeout": "x"}, {"join_timeout": float("inf")}, {"transport": "x"}],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        rolemaker.init(**options)


def stating(**fields):
    class Own(rolemaker.RoleMakerBase):
        def generate_role(self):
            for name, value in fields.items():
                setattr(self, name, value)

    return Own()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no role. Set _role"),
        ({"_role": Role.WORKER, "_current_id": 0}, "how many workers"),
        ({"_role": Role.WORKER, "_trainers_num": 2}, "worker -1, but"),
        ({"_role": Role.SERVER, "_current_id": 0, "_trainers_num": 2}, "in _server_endpoints"),
        ({"_role": 1, "_trainers_num": 3, "_worker_endpoints": SERVERS}, "3 workers, but lists 2"),
    ],
)
def test_fields_that_give_no_job_are_named_when_one_is_needed(fields, message):
    maker = stating(**fields)
    maker.generate_role()
    with pytest.raises(ConfigError, match=message):
        maker.barrier_all()


def test_the_plan_follows_the_fields():
    assert stating(_role=Role.SERVER, _current_id=1).role == "server"
    maker = UserDefinedRoleMaker(0, Role.WORKER, 2, SERVERS)
    assert (maker.rank, maker.servers.members) == (0, (2, 3))
    maker._role, maker._current_id, maker._trainers_num = Role.SERVER, 1, 3
    assert (maker.is_server(), maker.rank, maker.servers.members) == (True, 4, (3, 4))


def test_in_a_subclass_with_assign_the_fields_decide_nothing():
    class Own(rolemaker.RoleMakerBase):
        def assign(self):
            self._trainers_num = 1
            return Plan(["judge", "worker", "worker"]), 2

        def worker_index(self):
            return self.role_id() + 10

    maker = Own()
    assert (maker.size, maker.worker_num(), maker.worker_index()) == (3, 2, 11)
    assert maker._trainers_num == 1
