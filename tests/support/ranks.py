"""Scenarios that every rank of a job runs: `mpiexec -n 3 python ranks.py [NAME...]`. Each asserts for itself.

The oracle is one process that trains on the joined batch, which each rank also is for a while.
"""

import contextlib
import copy
import dataclasses
import math
import sys

import pytest
from comparing import assert_same

import gradkiln as gk
import gradkiln.distributed as dist
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.nn.parallel import DistributedDataParallel

STEPS, ROWS = 50, 4


def eager(function):
    return function


def assert_identical_on_all_ranks(module):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, {name: x.numpy().tobytes() for name, x in module.state_dict().items()})
    assert all(other == everyone[0] for other in everyone)


def collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = gk.arange(6.0).view(1, 2, 3) * gk.arange(1, size + 1).view(-1, 1, 1) - 2

    def exchange(x):
        reduced = [x.clone() for _ in dist.ReduceOp]
        for tensor, op in zip(reduced, dist.ReduceOp, strict=True):
            dist.all_reduce(tensor, op)
        # Ranks differ in what they know while compiling, and in what they go on to use.
        known, unused = gk.full((2,), rank, dtype=gk.int16), x * 2
        dist.all_reduce(known)
        dist.all_reduce(unused, async_op=True).wait()
        flags, narrow, pieces, whole = x > 3, x.bfloat16(), list(gk.empty(size, 3, 2)), gk.empty(2 * size, 3)
        dist.all_reduce(flags)
        dist.broadcast(narrow, size - 1)
        dist.barrier()
        dist.all_gather(pieces, x.T)
        dist.all_gather_into_tensor(whole, x)
        dist.all_reduce(x[:, 1])
        dist.all_reduce(gk.empty(0))
        return reduced, known, flags, narrow.float(), gk.stack(pieces), whole, unused if rank == 1 else None

    expected = [
        [everyone.sum(0), everyone.mean(0), everyone.prod(0), everyone.amin(0), everyone.amax(0)],
        gk.full((2,), sum(range(size)), dtype=gk.int16),
        *((everyone > 3).any(0), everyone[-1], everyone.mT, everyone.flatten(0, 1)),
        2 * everyone.sum(0) if rank == 1 else None,
    ]
    for function in (exchange, *[gk.compile(exchange)] * 2):
        assert_same(function(x := everyone[rank].clone()), expected)
        assert_same(x, gk.where(gk.arange(3) == 1, everyone.sum(0), everyone[rank]))
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        dist.all_reduce(x := gk.where(gk.arange(size + 1) == rank, math.nan, 1.0), op)
        assert x.isnan().tolist() == [True] * size + [False]
    dist.broadcast_object_list(objects := [rank, {"from": rank}], size - 1)
    assert objects == [size - 1, {"from": size - 1}]


class Net(nn.Module):
    """Has tied, frozen and float64 weights. Of its `extras`, a call uses those that it is told to."""

    def __init__(self, extras=0):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, 8), nn.LayerNorm(8)
        self.mix, self.frozen = nn.Conv1d(8, 8, 3, padding=1), nn.Linear(8, 8).requires_grad_(False)
        self.scale = nn.Parameter(gk.ones((), dtype=gk.float64))
        self.extras = nn.ModuleList(nn.Linear(8, 8) for _ in range(extras))

    def forward(self, ids, used=()):
        x = self.frozen(self.norm(self.mix(self.table(ids).mT).mT).tanh())
        for number in used:
            x = x + self.extras[number](x)
        return F.linear(x.mean(1), self.table.weight) * self.scale


def trained(wrap_step, wrap_model=eager, wrap_module=eager, micro_steps=1, to_none=True, uses=None, **options):
    """Train on this rank's rows, and beside that on all, and compare. `uses` gives a rank's extras at a step."""
    rank, size = dist.get_rank(), dist.get_world_size()
    gk.manual_seed(rank)
    module = Net(4 if uses else 0)
    model = DistributedDataParallel(wrap_module(module), find_unused_parameters=bool(uses), **options)
    whole, call = copy.deepcopy(module), wrap_model(model)
    ours, theirs = (gk.optim.AdamW(m.parameters(), 0.01, eps=1e-4, weight_decay=0.1) for m in (module, whole))

    def finish(module, optimizer):
        nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(to_none)

    def step(ids, labels, used, is_last):
        with contextlib.nullcontext() if is_last else model.no_sync():
            F.cross_entropy(call(ids, used), labels).backward()
        if is_last:
            finish(module, ours)

    step, before = wrap_step(step), gk.debug.counters()["traces"]
    gk.manual_seed(99)
    for number in range(STEPS):
        for micro in range(micro_steps):
            ids, used = gk.randint(7, (size, ROWS, 5)), [uses(r, number) if uses else () for r in range(size)]
            step(ids[rank].clone(), ids[rank, :, 0].clone(), used[rank], micro == micro_steps - 1)
            logits = (
                gk.cat([whole(*pair) for pair in zip(ids, used, strict=True)]) if uses else whole(ids.flatten(0, 1))
            )
            F.cross_entropy(logits, ids[:, :, 0].flatten()).backward()
        finish(whole, theirs)
    assert_identical_on_all_ranks(module)
    for (name, got), want in zip(module.state_dict().items(), whole.state_dict().values(), strict=True):
        assert (got - want).abs().max() < 1e-4, name
    return gk.debug.counters()["traces"] - before


def an_eager_step():
    trained(eager, bucket_cap_mb=1e-4)


def a_compiled_step():
    assert trained(gk.compile) == 1


def a_compiled_model_with_backward_outside():
    assert trained(eager, wrap_model=gk.compile, micro_steps=2) == 4
    assert trained(eager, wrap_module=gk.compile, micro_steps=2) == 2


def accumulating_into_gradients_that_are_kept():
    assert trained(gk.compile, micro_steps=2, to_none=False) <= 4


def parameters_that_only_some_ranks_use():
    # Rank 0 always does the same, and yet must follow what the others do. No rank uses the last.
    def uses(rank, step):
        return (0,) if rank == 0 else (1, 2) if rank == 1 and step % 3 else ()

    trained(eager, uses=uses)
    # One trace for each of the two patterns.
    assert trained(gk.compile, uses=uses) == 2
    model = DistributedDataParallel(Net(1))
    with pytest.raises(RuntimeError, match=r"extras\.0\.weight, extras\.0\.bias got no .*find_unused_parameters"):
        model(gk.ones(1, 5).long()).sum().backward()


def ragged_batches():
    # Rank 0 keeps its sizes, and each other rank traces again at a step of its own.
    rank, size = dist.get_rank(), dist.get_world_size()
    gk.manual_seed(0)
    module = Net(1).double()
    model, whole = DistributedDataParallel(module, find_unused_parameters=True), copy.deepcopy(module)

    def step(model, ids):
        model.zero_grad()
        F.cross_entropy(model(ids), ids[:, 0]).backward()

    compiled, before = gk.compile(step), gk.debug.counters()["traces"]
    for number in range(6):
        growth = [max(number - r, 0) if r else 0 for r in range(size)]
        batches = [gk.randint(7, (2 + r + more, 3 + 2 * more)) for r, more in enumerate(growth)]
        compiled(model, batches[rank])
        whole.zero_grad()
        (sum(F.cross_entropy(whole(ids), ids[:, 0]) for ids in batches) / size).backward()
        assert_same(*([parameter.grad for parameter in each.parameters()] for each in (module, whole)))
    assert gk.debug.counters()["traces"] - before == (2 if rank else 1)


def collectives_of_sizes_that_vary():
    rank, size = dist.get_rank(), dist.get_world_size()

    def exchange(x, pieces, whole):
        dist.all_gather(pieces, x)
        dist.all_gather_into_tensor(whole, x)
        dist.all_reduce(x)

    # One rank stays eager.
    function, before = gk.compile(exchange, dynamic=True) if rank else exchange, gk.debug.counters()["traces"]
    for rows in (3, 1, 17, 0):
        everyone = gk.arange(size * rows * 2.0).view(size, rows, 2)
        x, pieces, whole = everyone[rank].clone(), [gk.empty(rows, 2) for _ in range(size)], gk.empty(size * rows, 2)
        function(x, pieces, whole)
        assert_same([x, gk.stack(pieces), whole], [everyone.sum(0), everyone, everyone.flatten(0, 1)])
    # With no elements to send, the ranks only meet.
    assert gk.debug.counters()["traces"] - before == (2 if rank else 0)


def buffers_follow_rank_0():
    for wrap in (eager, gk.compile):
        model, rank = DistributedDataParallel(nn.BatchNorm1d(2, momentum=1)), dist.get_rank()
        wrap(lambda x, model=model: model(x).sum().backward())(gk.arange(8.0).view(4, 2) + rank)
        assert model.module.running_mean.tolist() == [3, 4]
        assert_identical_on_all_ranks(model)


def quantised_weights_are_sent_only_at_the_start():
    gk.manual_seed(dist.get_rank())
    for broadcast_buffers in (False, True):
        model = DistributedDataParallel(gk.quantize(nn.Linear(4, 3), "int4"), broadcast_buffers=broadcast_buffers)
        assert_identical_on_all_ranks(model)
        model.module.weight_codes.fill_(dist.get_rank())
        model(gk.ones(2, 4)).sum().backward()
        assert model.module.weight_codes.eq(dist.get_rank()).all()


def gradients_under_autocast_are_averaged_in_float32():
    # bfloat16 rounds away the fraction of each input, and could not hold their mean.
    rounded = [256.0**rank for rank in range(dist.get_world_size())]
    x = gk.full((2, 1), rounded[dist.get_rank()] * (1 + 2**-10))

    def step(model):
        with gk.autocast("cpu"):
            y = model(x)
        y.mean().backward()
        return y.dtype

    for wrap_step, wrap_model in (eager, eager), (gk.compile, eager), (eager, gk.compile):
        model = DistributedDataParallel(nn.Linear(1, 1))
        assert wrap_step(step)(wrap_model(model)) is gk.bfloat16
        assert model.module.weight.grad.item() == pytest.approx(sum(rounded) / len(rounded))


def only_backward_through_the_wrapper_averages():
    rank, size = dist.get_rank(), dist.get_world_size()
    model, x = DistributedDataParallel(nn.Linear(1, 1, bias=False)), gk.full((1, 1), float(rank))
    weight, mean = model.module.weight, (size - 1) / 2
    first, second = model(x), model(x)
    first.backward(), second.backward()
    assert weight.grad.item() == pytest.approx(2 * mean)

    def step(x):
        weight.grad = None
        model(x).backward()

    if rank == 0:
        # None of these may wait for another rank.
        weight.grad = None
        model.module(x + 1).backward()
        assert weight.grad.item() == gk.autograd.grad(model(x + 1), weight)[0].item() == 1
        assert gk.debug.compare(step, x) and "all_reduce" in str(gk.debug.profile(step, x))
    with gk.debug.find_nans():
        gk.compile(step)(x)
    assert weight.grad.item() == pytest.approx(mean)


def assert_averaged(make, loss_of, modes):
    """Check that `backward()` gives the mean of what each rank's input gives the bare module."""
    rank, size = dist.get_rank(), dist.get_world_size()
    gk.manual_seed(0)
    inputs, whole = gk.randn(size, 2, 1, 4, 4), make()
    (sum(loss_of(whole, x) for x in inputs) / size).backward()
    for wrap_step, wrap_model in modes:
        (module := copy.deepcopy(whole)).zero_grad()
        model = wrap_model(DistributedDataParallel(module))
        wrap_step(lambda x, model=model: loss_of(model, x).backward())(inputs[rank].clone())
        assert_same(*([parameter.grad for parameter in each.parameters()] for each in (module, whole)))


def a_gradient_penalty_by_itself():
    # Its history meets none of the forward pass, since the activation is piecewise linear.
    def make():
        return nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.LeakyReLU(), nn.Conv2d(2, 1, 2, bias=False))

    def penalty(model, x):
        x = x.clone().requires_grad_()
        return gk.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    assert_averaged(make, penalty, [(eager, eager), (gk.compile, eager)])


@dataclasses.dataclass(frozen=True)
class Result:
    parts: dict


class Prompt(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(gk.ones(4))

    def forward(self):
        return [Result({"weight": self.weight, "same": (self.weight.view(4),)})]


def parameters_that_are_returned_as_they_are():
    modes = [(eager, eager), (gk.compile, eager), (eager, gk.compile)]
    assert_averaged(Prompt, lambda model, x: (model()[0].parts["weight"] * x).sum(), modes)
    assert_averaged(Prompt, lambda model, x: (model()[0].parts["same"][0] * x).sum(), modes)


def gradients_that_view_the_users_memory():
    for wrap in (eager, gk.compile):
        model, flat = DistributedDataParallel(nn.Linear(1, 1)), gk.zeros(2)
        model.module.weight.grad, model.module.bias.grad = flat[:1].view(1, 1), flat[1:]
        step = wrap(lambda x, model=model: model(x).backward())
        for _ in range(2):
            flat.zero_()
            step(gk.full((1, 1), float(dist.get_rank())))
            assert flat.tolist() == pytest.approx([(dist.get_world_size() - 1) / 2, 1])


def one_compiled_call_of_two_wrappers():
    first, second = (DistributedDataParallel(nn.Linear(1, 1)) for _ in range(2))
    gk.compile(lambda x: (first(x), second(x)))(gk.full((1, 1), float(dist.get_rank())))[1].backward()
    assert first.module.weight.grad is None
    assert second.module.weight.grad.item() == pytest.approx((dist.get_world_size() - 1) / 2)


def models_that_differ():
    last = dist.get_world_size() - 1
    with pytest.raises(
        RuntimeError, match=rf"rank 0 has the parameter weight of float32\[3, 2\], where rank {last} .*4, 2"
    ):
        DistributedDataParallel(nn.Linear(2, 3 + (dist.get_rank() == last)))
    with pytest.raises(RuntimeError, match="where rank 1 has nothing more"):
        DistributedDataParallel(nn.Linear(2, 3, bias=dist.get_rank() != 1))


SCENARIOS = [
    collectives,
    an_eager_step,
    a_compiled_step,
    a_compiled_model_with_backward_outside,
    accumulating_into_gradients_that_are_kept,
    parameters_that_only_some_ranks_use,
    ragged_batches,
    collectives_of_sizes_that_vary,
    buffers_follow_rank_0,
    quantised_weights_are_sent_only_at_the_start,
    gradients_under_autocast_are_averaged_in_float32,
    only_backward_through_the_wrapper_averages,
    a_gradient_penalty_by_itself,
    parameters_that_are_returned_as_they_are,
    gradients_that_view_the_users_memory,
    one_compiled_call_of_two_wrappers,
    models_that_differ,
]

if __name__ == "__main__":
    dist.init_process_group()
    for scenario in SCENARIOS:
        if scenario.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            scenario()
            sys.stdout.write(f"{scenario.__name__}\n")
    sys.stdout.write(f"threads={gk.get_num_threads()}\n")
