"""Tensors, modules and programs on the device, as a user meets them."""

import copy
import io
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from exporting import trainer

import gradkiln as gk
from gradkiln.codegen.cuda import backend
from gradkiln.runtime.cuda.driver import driver
from gradkiln.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("device")


def test_tensors_move_and_say_where_they_are():
    x = gk.arange(6.0).view(2, 3).t().to("cuda")
    assert x.is_cuda and x.device == gk.device("cuda", 0) and x.cuda() is x and x.stride() == (1, 3)
    assert x[1].tolist() == [1, 4] and x[2, 1].item() == 5 and "device='cuda:0'" in repr(x)
    made = gk.ones(2, device=0), gk.zeros_like(x), x.new_ones(2), gk.tensor(x), gk.ones(2).to(x), gk.rand_like(x)
    assert all(y.is_cuda for y in (*made, copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.nonzero(), x[x > 2]))
    assert np.array_equal(x.cpu().numpy(), x.numpy(force=True)) and gk.cuda.synchronize() is None
    with pytest.raises(TypeError, match=r"use tensor\.cpu\(\)"):
        x.numpy()


def test_writes_reach_views_and_cross_devices(jit):
    def write(x, host):
        x[1:] = x[:-1]
        x[0].copy_(host)
        host.copy_(x[2] * gk.tensor(2.0))
        return x[gk.tensor([0, 2])].cpu()

    x, host = gk.arange(6.0, device="cuda").view(3, 2), gk.tensor([7.0, 8])
    assert jit(write)(x, host).numpy().tolist() == [[7, 8], [2, 3]] and host.tolist() == [4, 6]
    assert x.tolist() == [[7, 8], [0, 1], [2, 3]]


def test_gradients_return_to_each_leafs_device(jit):
    host, scale, weight = gk.ones(3, requires_grad=True), gk.tensor(2.0, requires_grad=True), gk.ones(3, device="cuda")
    y = jit(lambda: ((host * 3).cuda() * weight.requires_grad_() * scale).exp().log())()
    weight.data.zero_()
    y.cpu().sum().backward()
    assert [(t.grad.is_cuda, t.grad.sum().round().item()) for t in (host, scale, weight)] == [
        (False, 18),
        (False, 9),
        (True, 18),
    ]


def test_mixed_devices_are_refused(jit):
    with pytest.raises(RuntimeError, match=r"same device, but add got f32\[2\] on cuda:0, f32\[2\] on cpu"):
        jit(lambda a, b: a + b)(gk.ones(2, device="cuda"), gk.ones(2))
    with pytest.raises(RuntimeError, match="same device"):
        jit(gk.nn.Linear(2, 2).cuda())(gk.ones(2))
    with pytest.raises(RuntimeError, match="'cuda:1' is not available"):
        gk.ones(1, device="cuda:1")


def test_a_compiled_module_follows_its_weights():
    model, x = gk.compile(gk.nn.BatchNorm1d(2).eval(), freeze=True), gk.randn(3, 2)
    expected = model(x)
    assert model.cuda()(x.cuda()).cpu().allclose(expected) and model.num_batches_tracked.is_cuda
    assert model.cpu()(x).equal(expected)


def test_a_bad_index_names_its_line_and_changes_nothing(jit):
    def step(state, index):
        picked = state[index].sum() + state[index - 1].sum()
        state += picked

    state, index = gk.ones(4, device="cuda"), gk.tensor([1] * 40 + [9, 7], device="cuda")
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        (step := jit(step))(state, index)
    assert state.tolist() == [1] * 4
    step(state, index.clamp(max=2))
    assert state.tolist() == [85] * 4


def test_a_step_is_one_graph_and_moves_no_state():
    model, x = gk.nn.Linear(3, 2).cuda(), gk.randn(4, 3, device="cuda")
    optimizer = gk.optim.Adam(model.parameters())
    step = gk.compile(lambda x: (optimizer.zero_grad(), model(x).square().sum().backward(), optimizer.step()))
    step(x), step(x)
    with mock.patch.object(driver(), "_call", wraps=driver()._call) as call:
        step(x)
    assert [each.args[0] for each in call.call_args_list] == ["cuMemcpyHtoDAsync_v2", "cuGraphLaunch"]


def test_eager_ops_compile_once():
    x = gk.ones(5, 3, device="cuda")
    x[0] * 2
    with mock.patch.object(backend, "build_program") as build:
        assert (x[3] * 7).tolist() == [7] * 3 and not build.called


def test_the_devices_generator_draws_what_the_cpus_does():
    gk.manual_seed(5)
    assert gk.rand(7, device="cuda").cpu().equal(gk.rand(7)) and gk.randperm(9, device="cuda").cpu().equal(
        gk.randperm(9)
    )


def test_an_exhausted_device_is_reported_and_freed_memory_is_used_again():
    free, _ = gk.cuda.mem_get_info()
    with pytest.raises(gk.cuda.OutOfMemoryError, match=r"out of memory: [\d,.]+ MiB are needed"):
        gk.ones(1, device="cuda").expand(free // 2).clone()
    address = gk.ones(300, device="cuda").data_ptr()
    assert gk.ones(300, device="cuda").data_ptr() == address
    gk.cuda.empty_cache()


def test_other_libraries_share_the_memory():
    x = gk.arange(6.0, device="cuda").view(2, 3)[:, 1:]
    described = x.__cuda_array_interface__
    assert (described["data"][0], described["strides"], x.__dlpack_device__()) == (x.data_ptr(), (12, 4), (2, 0))
    gk.as_tensor(SimpleNamespace(__cuda_array_interface__=described)).add_(1)
    twin, x = gk.from_dlpack(x), None
    gk.zeros(6, device="cuda")
    assert (
        twin.is_cuda
        and twin.mul_(2).tolist() == [[4, 6], [10, 12]]
        and not hasattr(gk.ones(1), "__cuda_array_interface__")
    )
    with pytest.raises((RuntimeError, BufferError), match="device"):
        np.from_dlpack(twin)
    narrow = twin.bfloat16().T
    back = gk.from_dlpack(narrow.__dlpack__())
    assert (back.dtype, back.data_ptr(), back.tolist()) == (gk.bfloat16, narrow.data_ptr(), [[4, 10], [6, 12]])


def test_checkpoints_load_onto_the_device():
    gk.save({"x": [gk.ones(2, device="cuda")]}, file := io.BytesIO())
    for place in ("cpu", "cuda"):
        file.seek(0)
        (x,) = gk.load(file, map_location=place)["x"]
        assert x.device.type == place and x.tolist() == [1, 1]


def test_the_tools_that_need_the_cpu_say_so():
    x = gk.ones(2, device="cuda")
    with pytest.raises(NotImplementedError, match="only on the CPU"):
        gk.debug.compare(gk.neg, x)
    with gk.debug.find_nans(), pytest.raises(NotImplementedError, match="only the CPU"):
        x.log()
    with pytest.raises(gk.CompileError, match="export it from the CPU"):
        gk.aot.export(gk.neg, x, "never.gk")


def test_an_artifact_trains_on_the_device(tmp_path):
    t = trainer(lambda params: gk.optim.SGD(params, 0.1))
    gk.aot.export(t.entries, tmp_path / "model.gk", targets="sm_80")
    program = gk.aot.load(tmp_path / "model.gk")
    assert program.target == "sm_80" and program["train"](t.x.numpy(), t.y.numpy()) == pytest.approx(
        t.train(t.x, t.y).item()
    )
    program.set_learning_rate(0.5), t.optimizer.param_groups[0].update(lr=0.5)
    assert (loss := program["train"](t.x.cuda(), t.y.cuda())).is_cuda and loss.cpu().allclose(t.train(t.x, t.y))
    assert program.state_dict()["4.weight"].allclose(t.model[4].weight, atol=1e-6)
    with pytest.raises(gk.aot.ArtifactError, match="it has code for sm_80, but this processor"):
        gk.aot.load(tmp_path / "model.gk", "cpu")


def test_an_artifact_whose_sizes_vary_is_compiled_for_each(tmp_path):
    model, n = gk.nn.Linear(3, 2), gk.aot.Dim("n", max=9)
    entries = {
        "add": (lambda x, total: model(total.add_(x[1:])), (gk.ones(3, 3), gk.ones(2, 3)), ({0: n + 1}, {0: n})),
        "fixed": (model, gk.ones(3)),
    }
    gk.aot.export(entries, tmp_path / "model.gk", freeze=True, targets="sm_80")
    program = gk.aot.load(tmp_path / "model.gk")
    for rows in (4, 0, 1):
        x, total = gk.randn(rows + 1, 3), gk.ones(rows, 3)
        result = program["add"](x.cuda(), total)
        assert result.is_cuda and result.shape == (rows, 2) and result.cpu().allclose(model(x[1:] + 1), atol=1e-6)
        assert gk.equal(total, x[1:] + 1)
    assert program["fixed"](x[0]).allclose(model(x[0]), atol=1e-6)
    with pytest.raises(ValueError, match=r"expected x\.shape\[0\] \(n\+1\) to be 3, but it is 2"):
        program["add"](x, x.clone())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_the_demo_learns(device, run):
    status, out, _ = run("demo", "--device", "cuda", "--steps", "200")
    assert status == 0 and float(out.split()[-1]) < 2.7


@pytest.mark.parametrize("backward_inside", [True, False])
def test_what_a_checkpoint_computes_again_lies_where_it_did(backward_inside):
    class Square(gk.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            assert x.device == grad.device
            return 2 * x * grad

    def mixed(a, b):
        return Square.apply(Square.apply(a + 1).cuda()) + Square.apply((b + 1).cpu()).cuda()

    @gk.compile
    def step(a, b):
        loss = checkpoint(mixed, a, b).sum()
        return loss.backward() if backward_inside else loss

    a, b = gk.ones(2, requires_grad=True), gk.ones(2, device="cuda", requires_grad=True)
    loss = step(a, b)
    if not backward_inside:
        loss.backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([32, 32], [4, 4])
