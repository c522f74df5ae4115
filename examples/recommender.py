"""Predict ratings with embeddings on servers: mpirun -n 5 python examples/recommender.py [RATINGS]

RATINGS is MovieLens's u.data, ratings.dat or ratings.csv. Without it the ratings are made up.
A second run resumes from the checkpoint in --folder. Plain python trains the same model alone.
"""

import argparse
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import ratings
import torch

import rolemaker
import rolemaker.torch
from rolemaker import ps

BATCH = 512


class Recommender(torch.nn.Module):
    """Matrix factorisation with biases, plus a small network over both embeddings."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        # The first column of a row is its bias.
        self.users = rolemaker.torch.Embedding(1 + width, init=ps.Normal(0.05))
        self.items = rolemaker.torch.Embedding(1 + width, init=ps.Normal(0.05))
        self.mean = torch.nn.Parameter(torch.tensor(3.5))
        self.deep = torch.nn.Sequential(
            torch.nn.Linear(2 * (1 + width), 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        user, item = self.users(users), self.items(items)
        wide = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)
        return wide + self.deep(torch.cat([user, item], dim=1))[:, 0]


def load(path: Path | None) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Users, items and stars for training, and the same held out."""
    try:
        columns = ratings.read(path) if path else ratings.made_up()
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    order = np.random.default_rng(0).permutation(len(columns[0]))
    held_out, training = np.split(order, [min(len(order) // 10, 100_000)])
    return tuple(
        [torch.from_numpy(each[rows]) for each in columns] for rows in (training, held_out)
    )


@torch.no_grad()
def report(model: Recommender, step: int, training: list, held_out: list) -> None:
    users, items, stars = held_out
    error, baseline = (
        (guess - stars).square().mean().sqrt()
        for guess in (model(users, items), training[2].mean())
    )
    print(f"step {step}: held-out RMSE {error:.4f}; predicting the mean gives {baseline:.4f}")


def export(checkpoint: Path, path: Path) -> None:
    """Plain arrays, for np.load: 'users' has a row for each of 'users.ids', and so on."""
    tables = ps.load(checkpoint).tables
    ids = {f"{name}.ids": table.ids for name, table in tables.items() if table.ids is not None}
    np.savez(path, **ids, **{name: table.values for name, table in tables.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", type=Path, help="a MovieLens ratings file")
    parser.add_argument("--folder", type=Path, default="recommender-output", help="for results")
    parser.add_argument("--steps", type=int, default=500, help="in all, with those of earlier runs")
    options = parser.parse_args()
    checkpoint = options.folder / "checkpoint"
    saved = checkpoint if (checkpoint / "manifest.json").exists() else None

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = Recommender()
    tables = rolemaker.torch.tables(model, dense=ps.Adam(1e-3), sparse=ps.Adagrad(0.05, eps=1e-4))

    with rolemaker.init("server:2,evaluator:1,worker:*") as job:
        if job.is_server():
            ps.serve(job, tables, restore=saved)
            return
        training, held_out = load(options.ratings)

        if job.role == "evaluator":
            with ps.connect(job, tables, readonly=True) as client:
                optimizer, is_training = rolemaker.torch.ServerOptimizer(model.eval(), client), True
                while is_training:
                    time.sleep(1)
                    is_training = client.is_training()  # asked first, so the last report is final
                    optimizer.pull()
                    report(model, client.steps, training, held_out)
            return

        sampler = np.random.default_rng(0)  # alike on all workers, who share out each batch
        data = zlib.crc32(b"".join(column.numpy().tobytes() for column in training))
        if saved:
            extra = ps.load(saved, tables=[]).extra
            if extra["data"] != data:
                sys.exit(f"{saved} was trained on other ratings. Give another --folder.")
            sampler.bit_generator.state = extra["sampler"]
        with ps.connect(job, tables, restore=saved) as client:
            optimizer = rolemaker.torch.ServerOptimizer(model, client)
            while client.steps < options.steps:
                rows = job.workers.shard(sampler.integers(len(training[0]), size=BATCH))
                users, items, stars = (column[rows] for column in training)
                optimizer.zero_grad()
                # The servers add up the workers' gradients, giving the gradient of the batch's
                # mean.
                ((model(users, items) - stars).square().sum() / BATCH).backward()
                optimizer.step()
                is_due = client.steps % 100 == 0 or client.steps == options.steps
                if is_due and job.is_first_worker():
                    extra = {"sampler": sampler.bit_generator.state, "data": data}
                    client.save(checkpoint, extra=extra)
            if job.size == 1:
                report(model.eval(), client.steps, training, held_out)
        if job.is_first_worker() and client.steps:
            export(checkpoint, options.folder / "model.npz")


if __name__ == "__main__":
    main()
