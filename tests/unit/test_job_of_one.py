"""A process is never a job of one by accident: every pair of launchers, one inside the other."""

import itertools
import json

import pytest

from rolemaker import ConfigError
from rolemaker.cluster import detect, detection, mpirun


def tf_config(rank, size):
    cluster = {"worker": [f"host{at}:1" for at in range(size)]}
    return {
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
    }


def torch(rank, size):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "a", "MASTER_PORT": 1}


LAUNCHERS = {
    "rolemaker": lambda rank, size: {"ROLEMAKER_RANK": rank, "ROLEMAKER_SIZE": size},
    "paddle": lambda rank, size: {
        "PADDLE_TRAINER_ID": rank,
        "PADDLE_TRAINERS_NUM": size,
        "PADDLE_MASTER": "a:1",
    },
    "tensorflow": tf_config,
    "dmlc": lambda rank, size: {
        "DMLC_ROLE": "worker",
        "DMLC_WORKER_ID": rank,
        "DMLC_NUM_WORKER": size,
        "DMLC_NUM_SERVER": 0,
        "DMLC_PS_ROOT_URI": "a",
        "DMLC_PS_ROOT_PORT": 1,
    },
    "torchrun": lambda rank, size: torch(rank, size) | {"TORCHELASTIC_RUN_ID": "x"},
    "mpirun": lambda rank, size: {"PMI_RANK": rank, "PMI_SIZE": size},
    "torch": torch,
    "slurm": lambda rank, size: {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_NODELIST": "a",
    },
}


def variables(name, rank, size):
    return {key: str(value) for key, value in LAUNCHERS[name](rank, size).items()}


def test_every_source_is_tried_here():
    assert list(LAUNCHERS) == list(detection.BUILT_IN)


@pytest.mark.parametrize(
    ("one", "several"),
    [pair for pair in itertools.permutations(LAUNCHERS, 2) if set(pair) != {"torch", "torchrun"}],
)
def test_one_that_says_several_is_joined_or_the_process_stops(one, several):
    for rank in (0, 2):
        env = variables(one, 0, 1) | variables(several, rank, 3)
        order = list(LAUNCHERS)
        if (
            one in ("torchrun", "mpirun")
            and order.index(one) < order.index(several)
            and several != "torch"
        ):
            with pytest.raises(ConfigError, match=f"ROLEMAKER_LAUNCHER={several}.*={one}"):
                detect(env)
        else:
            info = detect(env)
            assert (info.source, info.rank, info.size) == (several, rank, 3)
        assert detect(env | {"ROLEMAKER_LAUNCHER": one}).size == 1
        assert detect(env | {"ROLEMAKER_LAUNCHER": several}).size == 3


@pytest.mark.parametrize("outer", LAUNCHERS)
def test_a_job_that_a_process_starts_is_free_of_its_launcher(outer):
    kept = {"PATH": "/bin", "PMIX_MCA_gds": "hash", "ROLEMAKER_TIMEOUT": "5"}
    env = detection.without_identity(variables(outer, 2, 3) | kept)
    assert kept.items() <= env.items()
    assert detect(env | variables("mpirun", 0, 1)).size == 1


def test_torchrun_wins_inside_a_pod_unless_it_has_the_pods_size():
    assert detect(tf_config(1, 2) | variables("torchrun", 5, 8)).source == "torchrun"
    assert detect(tf_config(1, 2) | variables("torchrun", 1, 2)).source == "tensorflow"
    assert detect(variables("dmlc", 1, 3) | variables("torchrun", 2, 4)).source == "dmlc"
    assert detect(tf_config(1, 2) | variables("torchrun", 0, 1)).source == "tensorflow"


def test_paddles_launcher_of_one_process_is_not_merged_into_the_step_around_it():
    env = variables("paddle", 0, 1) | {"PADDLE_GLOBAL_SIZE": "1"} | variables("slurm", 1, 2)
    with pytest.raises(ConfigError, match="told to start one process, but SLURM_STEP_NUM_TASKS=2"):
        detect(env)


def test_an_evaluator_stays_outside_the_step_that_started_it():
    env = {"TF_CONFIG": json.dumps({"task": {"type": "evaluator"}})}
    assert detect(env | variables("slurm", 2, 3)).is_outsider


@pytest.mark.parametrize(
    "env",
    [
        {"PET_NNODES": "2"},
        {"PET_NNODES": "1:4"},
        {"PADDLE_NNODES": "2"},
        {"SLURM_PROCID": "3"},
        {"LOCAL_WORLD_SIZE": "2"},
        tf_config(0, 1) | {"RANK": "1"},
        tf_config(0, 1) | {"PET_NNODES": "2"},
        {"RANK": "0", "WORLD_SIZE": "1", "GROUP_WORLD_SIZE": "2"},
    ],
)
def test_a_sign_of_others_with_no_way_to_them_is_refused(env):
    with pytest.raises(ConfigError, match="ROLEMAKER_LAUNCHER"):
        detect(env)
    assert detect(env | {"ROLEMAKER_LAUNCHER": "none"}) is None


def test_what_only_looks_like_such_a_sign():
    assert detect({"PET_NNODES": "1", "PADDLE_NNODES": "1:1", "SLURM_PROCID": "0"}) is None
    assert detect(tf_config(0, 1) | {"RANK": "0"}).size == 1


@pytest.mark.parametrize(
    ("env", "size", "expected"),
    [
        ({"PALS_RANKID": "3"}, 4, None),
        ({"PALS_RANKID": "3"}, 3, "PALS_RANKID=3"),
        ({"JSM_NAMESPACE_RANK": "0", "JSM_NAMESPACE_SIZE": "2"}, 1, "JSM_NAMESPACE_SIZE=2"),
        ({"OMPI_COMM_WORLD_SIZE": "4", "PMIX_RANK": "0"}, 2, "OMPI_COMM_WORLD_SIZE=4"),
        ({"OMPI_COMM_WORLD_SIZE": "1", "PMI_RANK": "1", "PMI_SIZE": "2"}, 2, None),
    ],
)
def test_a_world_must_fit_one_launchers_word(env, size, expected):
    assert detect(env).source == "mpirun"
    assert mpirun.contradiction(env, size) == expected
