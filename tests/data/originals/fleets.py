"""Two trainers and a server, with Paddle's variables: each of the four fleets."""

import os

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import role_maker as newer
from paddle.incubate.distributed.fleet import role_maker
from paddle.incubate.distributed.fleet.collective import fleet as collective_fleet
from paddle.incubate.distributed.fleet.parameter_server import distribute_transpiler, pslib
from report import case

ME = f"{os.environ['TRAINING_ROLE']} {os.environ.get('PADDLE_TRAINER_ID', 0)}"
QUERIES = "is_worker is_server is_first_worker worker_num server_num worker_index server_endpoints"


def answers(one):
    return {name: getattr(one, name)() for name in QUERIES.split()}


def for_fleet(maker):
    return maker.for_fleet() if hasattr(maker, "for_fleet") else maker


def older(one):
    one.init(for_fleet(role_maker.PaddleCloudRoleMaker()))
    return answers(one), one.split_files(list("abcde"))


def collectives():
    index = fleet.worker_index()
    fleet.util.barrier("worker")
    fleet.barrier_worker()
    return [
        fleet.util.all_reduce([index + 1, 4], "sum", "worker"),
        fleet.util.all_reduce(np.array([[index], [7]]), "max"),
        fleet.util.all_reduce(index + 2, "min").shape,
        fleet.util.all_gather(index + 3),
        fleet.all_reduce([index + 1]),
        fleet.util.get_file_shard(list("abc")),
    ]


paddle.enable_static()
fleet.init(for_fleet(newer.PaddleCloudRoleMaker()))
case(f"fleet, {ME}", lambda: [answers(fleet), fleet.worker_endpoints(), fleet.node_num()])
if fleet.is_worker():  # Paddle's launcher gives only the workers collectives
    case(f"collectives, {ME}", collectives)
case(f"transpiler, {ME}", lambda: older(distribute_transpiler.fleet))
case(f"collective, {ME}", lambda: older(collective_fleet))
case(f"pslib, {ME}", lambda: older(pslib.fleet))
