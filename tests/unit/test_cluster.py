"""data/environments holds what real launchers gave each of their processes."""

import json

import pytest
from support import ROOT

import rolemaker
from rolemaker import ConfigError
from rolemaker.cluster import detect, hostlist, slurm


def captured(launch, number, **changes):
    path = ROOT / "tests/data/environments" / launch / f"{number}.json"
    return json.loads(path.read_text()) | changes


@pytest.mark.parametrize(
    ("launch", "source", "roles"),
    [
        ("mpich", "mpirun", [None] * 4),
        ("openmpi", "mpirun", [None] * 4),
        ("paddle-collective", "paddle", [None] * 2),
        ("paddle-rpc", "paddle", [None] * 2),
        ("paddle-ps", "paddle", ["worker", "worker", "server", "server"]),
        ("paddle-heter", "paddle", ["worker", "worker", "server", "xpu", "xpu"]),
        ("paddle-coordinator", "paddle", ["worker", "worker", "server", "coordinator"]),
        ("torchrun", "torchrun", [None] * 2),
        ("torchrun-roles", "torchrun", ["server", "worker", "worker"]),
    ],
)
def test_captured_environments(launch, source, roles):
    infos = [detect(captured(launch, number)) for number in range(len(roles))]
    assert [(info.rank, info.role) for info in infos] == list(enumerate(roles))
    ((found, size, _, _),) = {(i.source, i.size, i.plan, i.rendezvous) for i in infos}
    assert (found, size) == (source, len(roles))


def test_values_as_people_type_them():
    clean = captured("paddle-ps", 3)
    typed = clean | {
        "TRAINING_ROLE": "'pserver'\r",
        "PADDLE_PSERVERS_IP_PORT_LIST": '"127.0.0.1:61298, 127.0.0.1:61299,"',
        "POD_IP": "localhost",
        "PADDLE_TRAINERS_NUM": " 2 ",
        "PADDLE_PSERVER_ID": "",
    }
    assert detect(typed) == detect(clean)


def test_the_operators_spelling():
    env = {
        "PADDLE_TRAINING_ROLE": "HETER",
        "PADDLE_TRAINER_ID": "1",
        "PADDLE_TRAINERS_NUM": "1",
        "POD_IP": "job-heter-1",
        "PADDLE_PORT": "41234",
        "PADDLE_TRAINER_ENDPOINTS": "job-worker-0:36000",
        "PADDLE_PSERVERS_IP_PORT_LIST": "job-ps-0:36000,job-ps-1:36000",
        "PADDLE_HETER_ENDPOINTS": "job-heter-0:36000,job-heter-1:36000",
    }
    assert (detect(env).role, detect(env).rank) == ("xpu", 4)
    assert detect(env | {"PADDLE_TRAINING_ROLE": "PSERVER"}).rank == 2
    assert detect(env | {"PADDLE_TRAINING_ROLE": "PSERVER", "PADDLE_PSERVER_ID": "0"}).rank == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_that_moved_to_the_backup_file(tmp_path, encoding):
    path = tmp_path / "backup é.json"
    env = captured("paddle-collective", 1, PADDLE_BACKUP_ENV_PATH=str(path))
    expected = detect(env).endpoints  # the file is not needed, so may be gone
    path.write_text(json.dumps(env | {"TOKEN": "hidden"}), encoding)
    del env["PADDLE_TRAINER_ENDPOINTS"]
    assert detect(env).endpoints == expected
    path.write_text('{"TOKEN": "hidden"')
    with pytest.raises(ConfigError, match="PADDLE_BACKUP_ENV_PATH") as info:
        detect(env)
    assert "hidden" not in str(info.value)


CLUSTER = {"ps": ["d:1"], "worker": ["b:1", "c:1"], "chief": ["a:1"], "evaluator": ["e:1"]}
DMLC = {
    "DMLC_ROLE": "server",
    "DMLC_NUM_WORKER": "2",
    "DMLC_NUM_SERVER": "2",
    "DMLC_PS_ROOT_URI": "::1",
    "DMLC_PS_ROOT_PORT": "9000",
}
STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2", "SLURM_STEP_NODELIST": "n[08-09]"}


def tf_config(job, index, cluster=CLUSTER):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


def test_tf_config():
    tasks = [("chief", 0), ("worker", 0), ("Worker", "1"), ("ps", 0.0)]
    assert [detect(tf_config(*task)).rank for task in tasks] == [0, 1, 2, 3]
    assert detect(tf_config("ps", 0)).plan.counts == {"worker": 3, "server": 1}
    assert detect(tf_config("evaluator", 0)).plan.roles == ("evaluator",)
    assert detect({"TF_CONFIG": "{}"}) is None
    saved = "\ufeff" + json.dumps(
        {"Cluster": CLUSTER, "TASK": {"Type": " PS ", "index": "0"}}, indent=1
    )
    assert detect({"TF_CONFIG": saved.replace("\n", "\r\n")}) == detect(tf_config("ps", 0))


def test_tf_config_with_a_map_of_indexes():
    mapped = CLUSTER | {"worker": {"1": "c:1", "0": "b:1"}}
    assert detect(tf_config("worker", 1, mapped)) == detect(tf_config("worker", 1))


def test_dmlc():
    assert (detect(DMLC).rank, detect(DMLC).plan.ranks("server")) == (None, (2, 3))
    assert detect(DMLC | {"DMLC_SERVER_ID": "1"}).rank == 3
    assert detect(DMLC | {"DMLC_TASK_ID": "2"}).rank == 2
    assert detect(DMLC).rendezvous.startswith("c10d://[::1]:9000")


def test_an_indexed_job_is_never_inferred_from_its_index_alone():
    assert detect({"JOB_COMPLETION_INDEX": "3"}) is None
    assert detect({"JOB_COMPLETION_INDEX": "3", "ROLEMAKER_SIZE": "4"}).rank == 3


def test_slurm_steps_get_their_own_ports_and_one_host():
    first, second = (detect(STEP | {"SLURM_STEP_ID": step}).rendezvous for step in "01")
    assert first != second
    assert first.startswith("c10d://n08:")
    assert detect(STEP | {"SLURMD_NODENAME": "n08", "SLURM_LOCALID": "0"}).hosts_store is True
    assert detect(STEP | {"SLURMD_NODENAME": "n09", "SLURM_LOCALID": "0"}).hosts_store is False


def test_the_innermost_launcher_wins():
    batch = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "-5"}
    assert detect(batch) is None
    assert "srun" in slurm.hint(batch)
    srun = STEP | {"PMI_RANK": "2", "PMI_SIZE": "4"}
    assert detect(srun | captured("torchrun", 0)).source == "torchrun"
    assert detect(STEP | captured("openmpi", 0) | {"RANK": "0"}).source == "mpirun"
    assert detect(srun | {"ROLEMAKER_LAUNCHER": "Slurm"}).source == "slurm"
    assert detect(srun | {"ROLEMAKER_LAUNCHER": "none"}) is None


@pytest.mark.parametrize(
    ("env", "parts"),
    [
        ({"PADDLE_TRAINERS_NUM": "two"}, ["NUM is 'two'", "PADDLE_TRAINER_ID", "TRAINING_ROLE"]),
        (
            captured("paddle-ps", 0, TRAINING_ROLE="", PADDLE_ROLE="", PADDLE_TRAINERS_NUM="two"),
            ["'two'", "TRAINING_ROLE"],
        ),
        (captured("paddle-ps", 0, PADDLE_TRAINER_ID="2"), ["from 0 to 1"]),
        (captured("paddle-ps", 0, PADDLE_TRAINERS_NUM="3"), ["lists 2"]),
        (captured("paddle-ps", 0, TRAINING_ROLE="BOSS"), ["TRAINER, PSERVER"]),
        (captured("paddle-ps", 0, PADDLE_PSERVERS_IP_PORT_LIST="a:1,a:1"), ["a:1 is listed twice"]),
        (captured("paddle-ps", 2, PADDLE_PORT="1"), ["127.0.0.1:1, which is not in"]),
        ({"RANK": "1"}, ["WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]),
        ({"ROLEMAKER_RANK": "-1"}, ["ROLEMAKER_SIZE", "'-1'"]),
        ({"ROLEMAKER_RANK": "0", "ROLEMAKER_ROLES": "worker:9999999999"}, ["at most"]),
        (DMLC | {"DMLC_ROLE": "joint", "DMLC_PS_ROOT_PORT": "70000"}, ["'joint'", "65535"]),
        (tf_config("worker", 2), ["from 0 to 1"]),
        (tf_config("boss", 0), ["'boss'"]),
        (tf_config("ps", 0, {"ps": "a:1"}), ["not a list"]),
        (tf_config("ps", 0, {"ps": {"0": "a:1", "2": "b:1"}}), ["no gap"]),
        ({"TF_CONFIG": "{'task': 1}"}, ["TF_CONFIG", "double quotes"]),
        (STEP | {"SLURM_STEP_NODELIST": "n[1-"}, ["'n[1-'"]),
        (STEP | {"SLURM_STEP_NODELIST": "n[0-9999999999]"}, ["more than 100000"]),
        ({"ROLEMAKER_LAUNCHER": "pbs"}, ["paddle, tensorflow"]),
        ({"ROLEMAKER_LAUNCHER": "slurm"}, ["none of its variables"]),
    ],
)
def test_one_error_lists_every_bad_variable(env, parts):
    with pytest.raises(ConfigError) as info:
        detect(env)
    assert [part for part in parts if part not in str(info.value)] == []


def test_node_lists():
    assert hostlist.expand("gpu-a-[08-10,15]") == [f"gpu-a-{n}" for n in ("08", "09", 10, 15)]
    assert hostlist.expand("head,n[001,003]") == ["head", "n001", "n003"]
    assert hostlist.expand("r[0-1]b[0-1]") == ["r0b0", "r0b1", "r1b0", "r1b1"]
    assert hostlist.expand("tux[2,1-2]") == ["tux2", "tux1", "tux2"]


@pytest.fixture
def set_variables(monkeypatch):
    return lambda env: [monkeypatch.setenv(*item) for item in env.items()]


def test_makers_answer_what_the_variables_state_without_connecting(set_variables):
    set_variables(captured("paddle-heter", 4))
    maker = rolemaker.PaddleCloudRoleMaker()
    assert (maker.is_xpu(), maker.role_id(), maker.worker_num(), maker.xpu_num()) == (True, 1, 2, 2)
    assert maker.get_trainer_endpoints() == ["127.0.0.1:29621", "127.0.0.1:29622"]
    assert maker.get_previous_trainers() == ["127.0.0.1:29623"]
    with pytest.raises(ConfigError, match="needs the role 'judge'"):
        rolemaker.EnvRoleMaker(layout="judge:1,worker:*").generate_role()
    with pytest.raises(ConfigError, match="is_collective"):
        rolemaker.PaddleCloudRoleMaker(is_collective=True).generate_role()


def test_a_launcher_that_gives_only_ranks_takes_the_layout(set_variables):
    set_variables(captured("paddle-collective", 0))
    assert rolemaker.PaddleCloudRoleMaker(is_collective=True).is_first_worker()
    assert rolemaker.EnvRoleMaker(layout="symmetric").get_pserver_endpoints() == ["127.0.0.1:51931"]
    with pytest.raises(ConfigError, match=r"no MPI world. Use rolemaker.init"):
        rolemaker.MPISymmetricRoleMaker().generate_role()


def test_general_maker_without_a_barrier_of_all(set_variables):
    set_variables(captured("paddle-ps", 1, PADDLE_IS_BARRIER_ALL_ROLE="0"))
    maker = rolemaker.GeneralRoleMaker(use_metric=True, use_ps_gpu=True)
    maker.generate_role()
    maker._barrier_all()
    maker._barrier_worker()
    assert (maker.worker_index(), maker.worker_num(), maker._get_size()) == (1, 2, 4)
    assert (maker.all_reduce(3), maker._worker_gather(3), maker.local_rank) == (3, [3], 0)


@pytest.mark.parametrize(
    ("env", "is_collective", "words"),
    [
        (captured("paddle-collective", 0, TRAINING_ROLE="TRAINER"), False, "has no servers"),
        (captured("paddle-ps", 2, PADDLE_PORT="1", PADDLE_TRAINER_ID="0"), False, "not in PADDLE"),
        ({"PADDLE_TRAINER_ENDPOINTS": "a:1,b:1"}, True, "worker 0 of 2"),
    ],
)
def test_doubtful_variables_of_paddle_give_a_warning(set_variables, env, is_collective, words):
    set_variables(env)
    with pytest.warns(UserWarning, match=words):
        assert rolemaker.PaddleCloudRoleMaker(is_collective).role_id() == 0


def test_a_collective_worker_with_no_id_is_found_by_its_endpoint(set_variables):
    set_variables(captured("paddle-collective", 1, PADDLE_TRAINER_ID=""))
    assert rolemaker.PaddleCloudRoleMaker(is_collective=True).worker_index() == 1
