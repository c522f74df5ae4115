"""torch models on the parameter server, with plain torch as the oracle."""

import contextlib
import copy
import importlib.util
import io
import weakref

import numpy as np
import pytest
from support import need

import rolemaker
from rolemaker import ConfigError, ps
from rolemaker.testing import run

IDS = [-(2**63), -1, 0, 5, 2**53, 2**53 + 1, 2**63 - 1]  # plain torch gets places in this list
DENSE, SPARSE = ps.SGD(0.05, momentum=0.9), ps.SGD(0.1)


def import_torch():
    """Not at the top, where every run of the suite would wait for it."""
    global torch, nn, assert_close, Embedding, EmbeddingBag, ServerOptimizer, tables
    import torch
    from torch import nn
    from torch.testing import assert_close

    from rolemaker.torch import Embedding, EmbeddingBag, ServerOptimizer, tables


@pytest.fixture(autouse=True)
def torch_is_installed():
    need(importlib.util.find_spec("torch"), "torch")
    import_torch()
    torch.manual_seed(0)


@contextlib.contextmanager
def alone(model, dense=DENSE, sparse=SPARSE, **options):
    made = tables(model, dense=dense, sparse=sparse, **options)
    with rolemaker.init() as job, ps.connect(job, made) as client:
        yield ServerOptimizer(model, client), client


def ids_at(places):
    return torch.tensor(IDS)[torch.as_tensor(places, dtype=torch.int64)]


def stored(client, name):
    return sorted(int(each) for ids, _ in client.items(name) for each in ids)


def rows_of(client, name):
    return torch.tensor(client.pull(name, IDS, create=False))


def make_net():
    net = nn.ModuleDict({"words": Embedding(3), "out": nn.Linear(3, 1), "rare": nn.Linear(3, 1)})
    net["again"], net["tied"] = net["words"], nn.Linear(3, 1, bias=False)
    net["tied"].weight = net["out"].weight
    net["small"] = nn.Embedding(len(IDS), 3, sparse=True)
    net.scale, net.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0, 3))
    return net.double()


def plain_twin(net, client):
    twin = copy.deepcopy(net)
    twin["words"] = twin["again"] = nn.Embedding.from_pretrained(rows_of(client, "words"), False)
    twin["small"].sparse = False
    others = [each for each in twin.parameters() if each is not twin["words"].weight]
    groups = [{"params": others, "lr": 0.05, "momentum": 0.9}, {"params": twin["words"].weight}]
    return twin, torch.optim.SGD(groups, lr=0.1)


def loss_of(net, seed, rare=False, small=False):
    places = torch.from_numpy(np.random.default_rng(seed).integers(len(IDS), size=(2, 4)))
    ids = ids_at(places) if isinstance(net["words"], Embedding) else places
    hidden = (net["words"](ids[0]) * net["again"](ids[1]) * net.scale).tanh()
    hidden = hidden + net["small"](places[0]) if small else hidden
    return (net["out"](hidden) + net["rare" if rare else "tied"](hidden) - 1).square().mean()


def assert_twins(net, client, twin):
    assert_close(rows_of(client, "words"), twin["words"].weight)
    for name, parameter in net.named_parameters():
        if name != "words.rows":
            assert_close(parameter, twin.get_parameter(name))


def usual(net, optimizer, step):
    optimizer.zero_grad()
    loss_of(net, step, rare=step == 1, small=True).backward()
    optimizer.step()


def accumulating(net, optimizer, step):
    net.zero_grad()
    for part in range(3):
        loss_of(net, 10 * step + part).backward()
    for parameter in net.parameters():
        if parameter.grad is not None:
            parameter.grad /= 3
    optimizer.step()


def discarding(net, optimizer, step):
    loss_of(net, 100 + step).backward()
    loss = loss_of(net, step)
    net.zero_grad(set_to_none=step % 2 == 0)
    loss_of(net, 200 + step)
    torch.autograd.grad(loss_of(net, 300 + step), net.scale)
    loss.backward(retain_graph=True)
    loss.backward(inputs=list(net.parameters()))
    optimizer.step()


def never_zeroing(net, optimizer, step):
    loss_of(net.eval(), step).backward()
    optimizer.step()


def clipping(net, optimizer, step):
    optimizer.zero_grad()
    loss_of(net, step).backward()
    assert nn.utils.clip_grad_norm_(net.parameters(), 0.1, [2, "inf"][step % 2]) > 0.1
    nn.utils.clip_grad_value_(net.parameters(), 0.01)
    optimizer.step()


def freezing(net, optimizer, step):
    net.requires_grad_(step != 2)
    net["out"].requires_grad_(step > 0)
    usual(net, optimizer, step)


def penalising_in_a_closure(net, optimizer, step):
    def closure():
        optimizer.zero_grad()
        weights = [each for name, each in net.named_parameters() if name != "words.weight"]
        loss = loss_of(net, step) + sum(each.square().sum() for each in weights)
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) > 0


@pytest.mark.parametrize(
    "loop",
    [usual, accumulating, discarding, never_zeroing, clipping, freezing, penalising_in_a_closure],
)
def test_a_loop_does_what_it_does_in_plain_torch(loop):
    net = make_net()
    with alone(net) as (optimizer, client):
        twin, plain = plain_twin(net, client)
        for step in range(4):
            loop(net, optimizer, step)
            loop(twin, plain, step)
            assert_twins(net, client, twin)
        assert client.steps == 4


def test_the_tables_of_a_model():
    net = make_net()
    made = tables(net, dense=DENSE, sparse=SPARSE)
    dense = {"scale", "out.weight", "out.bias", "rare.weight", "rare.bias", "small.weight"}
    assert made.keys() == dense | {"words"}
    net.scale.data.fill_(9)
    with rolemaker.init() as job, ps.connect(job, made) as client:
        ServerOptimizer(net, client)
    assert net.scale == 0.5
    assert list(tables(nn.Linear(2, 1), dense=DENSE)) == ["weight", "bias"]
    assert list(tables(Embedding(2), sparse=SPARSE)) == ["embedding"]


@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_the_call_forms(mode, padding):
    flat, offsets = [3, 1, 6, 6, 0, 1, 4, 5], torch.tensor([0, 3, 3, 5, 6, 8])
    calls = [([[0, 1, 1], [6, 2, 6], [1, 1, 1]],), ([[2, 3]],), ([[1]],)]
    kinds, options = (Embedding, nn.Embedding), {}
    if mode is None:
        calls += [(4,), ([],), ([[flat]],)]
    else:
        kinds, options = (EmbeddingBag, nn.EmbeddingBag), {"include_last_offset": mode == "sum"}
        options |= {} if mode == "mean" else {"mode": mode}
        calls += [(flat, offsets), ([], torch.tensor([0, 0]))]
        calls += [(flat, offsets, torch.rand(8))] if mode == "sum" else []
    ours = kinds[0](2, padding_idx=padding and IDS[padding], **options)
    with alone(ours) as (optimizer, client):
        weight = rows_of(client, "embedding")
        if padding:
            weight[padding] = 0
        theirs = kinds[1].from_pretrained(weight, False, padding_idx=padding, **options)
        plain = torch.optim.SGD(theirs.parameters(), 0.1)
        for places, *rest in calls * 2:
            results = ours(ids_at(places), *rest), theirs(torch.tensor(places).long(), *rest)
            assert_close(*results)
            for result, each in zip(results, (optimizer, plain), strict=True):
                each.zero_grad()
                result.mul_(2).sin().sum().backward()
                each.step()
        assert (IDS[1] in stored(client, "embedding")) == (padding is None)


def test_only_ids_that_get_a_gradient_are_kept():
    model = Embedding(2)
    with alone(model) as (optimizer, client):
        with torch.no_grad():
            assert not model(torch.tensor([1])).requires_grad
        with torch.inference_mode():
            model(torch.tensor([2]))
        result = model.eval()(torch.tensor([3]))
        pulled = weakref.ref(result.grad_fn.next_functions[0][0])
        del result
        assert pulled() is None
        assert not model.train().requires_grad_(False)(torch.tensor([4])).requires_grad
        optimizer.step()
        model.requires_grad_()(torch.tensor([5])).sum().backward()
        optimizer.zero_grad(set_to_none=False)
        for ids in ([7, 6, 7], [7]):
            model(torch.tensor(ids, dtype=torch.int32)).sum().backward()
        assert (model.rows.ids.tolist(), model.rows.grad.tolist()) == ([6, 7], [[1, 1], [3, 3]])
        optimizer.step()
        assert stored(client, "embedding") == [6, 7]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_model_of_16_bits_keeps_small_updates(dtype):
    model = nn.Sequential(Embedding(1, init=1), nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.to(getattr(torch, dtype))[1].weight)
    with alone(model, ps.SGD(1e-4), ps.SGD(1e-4)) as (optimizer, _):
        for _ in range(100):
            optimizer.zero_grad()
            model(torch.tensor([9])).sum().backward()
            optimizer.step()
        result = model(torch.tensor([9]))
        assert result.dtype == getattr(torch, dtype)
        assert result.item() == pytest.approx(0.98, abs=0.005)


def test_a_saved_model_trains_once_it_is_bound_again():
    model, file = Embedding(1, init=1), io.BytesIO()
    model.load_state_dict(Embedding(1).state_dict(), assign=True)
    with alone(model):
        model(torch.tensor(1)).backward()
        torch.save(model, file)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with pytest.raises(ConfigError, match=r"First make rolemaker\.torch\.ServerOptimizer"):
        model(torch.tensor(1))
    with alone(model) as (optimizer, _):
        model(torch.tensor(1)).backward()
        optimizer.step()
        assert model(torch.tensor(1)).item() == pytest.approx(0.9)


def test_mistakes_name_the_fix():
    def refused(message, call, *arguments, **keywords):
        with pytest.raises(ConfigError, match=message):
            call(*arguments, **keywords)

    net, odd = make_net(), nn.Module()
    refused("'scale' has no optimizer.*dense=", tables, net, sparse=SPARSE)
    refused("'words' has no optimizer.*sparse=", tables, net, dense=DENSE)
    refused("Module itself", tables, net.parameters())
    refused("'weight' is torch.complex64", tables, nn.Linear(1, 1, dtype=torch.cfloat), dense=DENSE)
    odd.register_buffer("salt", torch.tensor(2**53 + 1))
    refused("'salt'.*persistent=False", tables, odd)
    refused("from 1 up", Embedding, 0)
    refused("integer id", Embedding, 2, padding_idx=0.5)
    refused("'sum', 'mean' or 'max'", EmbeddingBag, 2, mode="avg")
    refused("ps.connect", ServerOptimizer, net, None)
    with alone(net) as (optimizer, client):
        refused("'words' are torch.float32.*int64", net["words"], torch.ones(2))
        refused("'words' are of type list", net["words"], [1])
        schedulers = torch.optim.lr_scheduler
        refused("function of the step", schedulers.StepLR, optimizer, 10)
        refused("function of the step", schedulers.OneCycleLR, optimizer, 0.1, 10)
        refused("function of the step", schedulers.ReduceLROnPlateau, optimizer)
        refused("client.save", optimizer.state_dict)
        for name, module in (("words", Embedding(4)), ("out", nn.Linear(3, 2))):
            refused(f"'{name}.*same model", ServerOptimizer, nn.ModuleDict({name: module}), client)


def with_fixed_parts(net):
    net["rare"].bias.requires_grad_(False)
    net["norm"] = nn.BatchNorm1d(2, affine=False)
    net.register_buffer("projection", torch.randn(2, 3))
    net.register_buffer("mask", torch.rand(40) > 0.5)
    net.register_buffer("own", torch.randn(1), persistent=False)
    net.order = nn.Parameter(torch.randperm(20), requires_grad=False)
    return net


def on_servers(job):
    import_torch()
    torch.set_num_threads(1)
    torch.manual_seed(job.rank)
    net = with_fixed_parts(make_net())
    made = tables(net, dense=DENSE, sparse=SPARSE)
    made |= tables(Embedding(1, init=1 + 2**-10), sparse=SPARSE, wire="bfloat16")
    if job.is_server():
        ps.serve(job, made)
        return None
    with ps.connect(job, made, readonly=job.role == "evaluator") as client:
        optimizer = ServerOptimizer(net, client)
        twin, plain = plain_twin(net, client)
        job.group("worker", "evaluator").barrier()
        for step in range(5):
            # Only worker 0 uses "rare", once. Batch norm sees 1s on it, and 3s on worker 1.
            losses = [
                lambda model, step=step: loss_of(model, step, rare=step == 1),
                lambda model, step=step: loss_of(model, 10 + step, small=True),
            ]
            plain.zero_grad()
            sum(loss(twin) for loss in losses).backward()
            plain.step()
            twin["norm"](torch.full((4, 2), 2.0))
            if job.is_worker():
                optimizer.zero_grad()
                losses[job.role_rank](net).backward()
                net["norm"](torch.full((4, 2), 1.0 + 2 * job.role_rank))
                before = list(client.stats.requests)
                optimizer.step()
                assert client.stats.requests == [count + 1 for count in before]
                assert_twins(net, client, twin)
        client.sync()
        optimizer.pull()
        assert_twins(net, client, twin)
        assert_close(net["norm"].state_dict(), twin["norm"].state_dict())
        assert client.pull("embedding", [0]) == 1  # rounded on the wire
    return {name: each.tolist() for name, each in net.state_dict().items()}, net.own.item()


def on_servers_in_two_modes(job):
    result = on_servers(job)
    norm = nn.BatchNorm1d(1, momentum=1.0, affine=False)  # a model with nothing but buffers
    if job.is_server():
        ps.serve(job, tables(norm), staleness=None, combine="mean")
    elif job.is_worker():
        with ps.connect(job) as client:
            optimizer = ServerOptimizer(norm, client)
            for turn in range(2):
                if turn == job.role_rank:
                    norm(torch.full((2, 1), 5.0 + turn))
                optimizer.step()
                client.sync()
                optimizer.pull()
                assert (norm.running_mean, norm.num_batches_tracked) == (5 + turn, 1 + turn)
    return result


def test_workers_and_an_evaluator_that_began_with_different_values_equal_serial_torch():
    results = run(on_servers_in_two_modes, 5, "server:2,evaluator:1,worker:2", timeout=200)
    states, own = zip(*filter(None, results), strict=True)
    assert states[0] == states[1] == states[2]
    assert len(set(own)) == 3


def test_a_probe_of_the_gradient_adds_nothing_to_the_rows():
    model = nn.Sequential(Embedding(2, init=1), nn.Linear(2, 1))
    with alone(model):
        for dtype in (torch.float32, torch.float64):
            model.to(dtype).zero_grad()
            loss = model(ids_at([1, 1])).sum()
            torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            assert model[0].rows.grad is None
            loss.backward()
            assert_close(model[0].rows.grad, 2 * model[1].weight)


def test_a_change_that_the_servers_would_undo_is_refused():
    model = nn.Linear(2, 1)
    with alone(model) as (optimizer, client):
        with torch.no_grad():
            model.bias.fill_(100)
        with pytest.raises(ConfigError, match=r"client.assign\('bias'"):
            optimizer.step()
        client.assign("bias", model.bias)
        optimizer.pull()
        optimizer.step()
        assert (model.bias.item(), client.steps) == (100, 1)
    with pytest.raises(ConfigError, match=r"EmbeddingBag\(16\)"):
        EmbeddingBag(1000, 16)
