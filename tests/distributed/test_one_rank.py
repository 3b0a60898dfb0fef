"""A world of one rank, which needs no MPI: the same programs, their plans, and what is refused."""

import os
import subprocess
import sys

import pytest
import ranks
from hardening import hardened
from ir_text import copies, kernels
from plans import plan

import gradkiln as gk
import gradkiln.distributed as dist
from gradkiln import nn
from gradkiln.nn.parallel import DistributedDataParallel
from gradkiln.runtime.distributed.world import _share_of_cores
from gradkiln.utils.data import DistributedSampler


@pytest.fixture(autouse=True)
def group():
    dist.init_process_group()
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_the_same_programs_run():
    assert (dist.get_rank(), dist.get_world_size()) == (0, 1)
    ranks.only_backward_through_the_wrapper_averages()
    with hardened():
        ranks.collectives()


def step_of(model):
    optimizer = gk.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def test_gradients_are_made_in_their_buckets_and_summed_in_place():
    layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())))
    graph = plan(step_of(DistributedDataParallel(layers, bucket_cap_mb=0.5)), gk.ones(64, 256))
    sums = [node for node in graph.nodes if node.op.name == "all_reduce"]
    assert len(sums) == 2 and copies(graph) == []
    assert all(node.inputs[0].buffer is node.outputs[0].buffer and node.outputs[0] in graph.outputs for node in sums)
    assert all("contract" in kernel or "sum" in kernel for kernel in kernels(graph) if "update" in kernel)


def test_collectives_keep_their_order_and_are_neither_shared_nor_dropped_nor_repeated():
    def inner(x):
        dist.all_reduce(y := x.detach().exp(), dist.ReduceOp.MAX)
        return (x * y).sin()

    def function(x):
        dist.broadcast(x.detach().tanh().tanh(), 0)
        dist.barrier(), dist.barrier()
        return gk.autograd.grad(gk.utils.checkpoint.checkpoint(inner, x).sum(), x)

    names = [name for name in kernels(plan(function, gk.ones(3, requires_grad=True))) if name in dist.__all__]
    assert names == ["broadcast", "barrier", "barrier", "all_reduce"]


def test_dumps_show_collectives_and_exports_refuse_them(run, tmp_path):
    (tmp_path / "model.py").write_text("import gradkiln as gk\ndef step(x):\n    gk.distributed.all_reduce(x)\n")
    target = "model.py:step", "--input", "f32[4]"
    assert all("all_reduce(" in run("dump", *target, "--after", stage)[1] for stage in ("trace", "memory", "loops"))
    assert run("dump", *target, "-o", "step.ir")[0] == run("dump", *target, "-o", "step.html")[0] == 0
    for source in (target, ["step.ir"]):
        assert "has the collective all_reduce at model.py:3" in run("compile", *source, "-o", "step.gk")[2]
    model = DistributedDataParallel(nn.Linear(2, 2))
    with pytest.raises(gk.CompileError, match="on the `module` of a DistributedDataParallel"):
        gk.aot.export(step_of(model), (gk.ones(1, 2),), "step.gk")
    assert not (tmp_path / "step.gk").exists()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (dist.init_process_group, ValueError, "twice"),
        (lambda: dist.broadcast(gk.ones(1), 1), ValueError, "no rank 1 in a world of 1"),
        (lambda: dist.all_reduce(gk.ones(1).int(), dist.ReduceOp.AVG), RuntimeError, "needs floating-point"),
        (lambda: dist.all_gather([gk.ones(2)], gk.ones(3)), RuntimeError, r"1 of f32\[3\], but got \[f32\[2\]\]"),
        (lambda: dist.barrier(group=[0]), NotImplementedError, "leave out group"),
        (gk.compile(lambda: dist.all_gather_object([0], 1)), gk.CompileError, "call it outside"),
        (lambda: DistributedDataParallel(nn.ReLU()), RuntimeError, "no parameter that requires grad"),
        (lambda: (dist.destroy_process_group(), dist.get_rank()), ValueError, "call init_process_group"),
        (lambda: (dist.destroy_process_group(), dist.init_process_group(world_size=2)), ValueError, "mpiexec"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_trace_follows_whether_there_is_a_group():
    function = gk.compile(lambda: gk.tensor(dist.is_initialized()))
    assert function().item() and not (dist.destroy_process_group() or function().item())


def test_another_launcher_is_not_taken_for_a_world_of_one():
    command = [sys.executable, "-c", "import gradkiln; gradkiln.distributed.init_process_group()"]
    result = subprocess.run(command, env=os.environ | {"WORLD_SIZE": "4"}, capture_output=True, text=True, check=False)
    assert "WORLD_SIZE is 4, but MPI has one rank" in result.stderr


def test_ranks_share_the_cores_that_they_have_in_common():
    everything, low, high = (frozenset(cores) for cores in (range(8), range(4), range(4, 8)))
    assert [_share_of_cores(everything, [everything] * count) for count in (1, 3, 9)] == [8, 2, 1]
    assert [_share_of_cores(own, [low, low, high]) for own in (low, high)] == [2, 4]


@pytest.mark.parametrize(("size", "drop_last"), [(10, False), (10, True), (9, False), (1, False), (0, False)])
def test_the_sampler_deals_as_pytorchs_does(size, drop_last):
    theirs = pytest.importorskip("torch").utils.data.DistributedSampler
    for rank in range(3):
        a, b = (kind(range(size), 3, rank, False, drop_last=drop_last) for kind in (DistributedSampler, theirs))
        assert (list(a), len(a)) == (list(b), len(b))


def test_the_sampler_shuffles_alike_on_all_ranks_and_anew_each_epoch():
    def order(epoch):
        for sampler in (samplers := [DistributedSampler(range(30), 3, rank) for rank in range(3)]):
            sampler.set_epoch(epoch)
        return [index for sampler in samplers for index in sampler]

    assert sorted(order(0)) == list(range(30)) and order(0) == order(0) != order(1)
    assert len(DistributedSampler(range(30))) == 30
