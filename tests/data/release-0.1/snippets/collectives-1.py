import torch

import rolemaker

model, x, y = torch.nn.Linear(4, 1), torch.ones(64, 4), torch.zeros(64, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with rolemaker.init() as job:
    workers = job.workers
    model.load_state_dict(workers.broadcast(model.state_dict()))
    x, y = workers.shard(x), workers.shard(y)
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        workers.all_reduce_many(gradients, "mean", out=gradients, weight=len(x))
        optimizer.step()
    totals = workers.all_reduce_many({"loss": loss.item() * len(x), "samples": len(x)})
    assert totals["samples"] == 64
