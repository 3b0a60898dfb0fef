"""Gradients, dropout and checkpoints through the back end."""

import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_backend import check, check_training, compiled  # noqa: E402


def test_an_output_may_be_written_before_backward():
    x = torch.randn(3, 4, requires_grad=True)
    compiled(lambda x: (x * 3).view(12))(x).mul_(2).sum().backward()
    assert (x.grad == 6).all()


def test_a_graph_may_be_retained():
    x, function = torch.zeros(3, requires_grad=True), compiled(lambda x: (x + 1).exp().log(), True)
    function(x).sum().backward()
    y = function(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    assert_close(x.grad, torch.full((3,), 3.0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_training_in_each_dtype(dtype):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    tolerance = 8 * torch.finfo(dtype).eps
    check_training(model, compiled(model), torch.randn(4, 8, dtype=dtype), atol=tolerance, rtol=tolerance)


def test_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    with torch.autocast("cpu", torch.bfloat16):
        check_training(model, compiled(model), torch.randn(4, 8), atol=0.06, rtol=0.06)


def test_training_updates_buffers_and_keeps_images_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    check_training(model, compiled(model), *torch.randn(2, 2, 3, 6, 6), atol=1e-4, rtol=1e-4)


def test_saved_tensors_that_a_hook_lays_out_anew():
    def function(x, y):
        return (x.T * y).sin()

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous(), lambda x: x):
        check(compiled(function), function, lambda: [torch.randn(3, 4).T.requires_grad_(), torch.randn(4).expand(3, 4)])


def test_gradients_come_in_the_strides_of_their_parameters():
    weight = torch.randn(4, 5).T.requires_grad_()
    addresses = []
    weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    compiled(lambda x: x @ weight)(torch.randn(3, 5)).sum().backward()
    assert addresses == [weight.grad.data_ptr()]


def test_a_compiled_optimizer_follows_its_parameters_into_another_layout():
    models = [nn.Conv2d(2, 3, 2) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]
    steps = torch.compile(optimizers[0].step, backend="gradkiln", options={"strict": True}), optimizers[1].step
    for number, x in enumerate(torch.randn(4, 1, 2, 3, 3)):
        for model, step in zip(models, steps, strict=True):
            model.zero_grad()
            model(x).sin().sum().backward()
            if number == 2:
                # Dynamo guards the strides of neither this nor its next gradient.
                model.weight.data = model.weight.data.contiguous(memory_format=torch.channels_last)
            step()
        assert_close(models[0].state_dict(), models[1].state_dict())


def test_nested_regions_at_sizes_that_vary():
    @torch.compiler.nested_compile_region
    def block(x):
        return x.sin().mean(0) * x

    def function(x):
        return block(block(x))

    check(compiled(function, True), function, lambda: [torch.randn(3, 4, requires_grad=True)])


def test_compiled_autograd(graphs):
    model = nn.Linear(3, 2)
    with torch._dynamo.compiled_autograd._enable(compiled):
        model(torch.ones(4, 3)).sum().backward()
    assert (model.weight.grad == 4).all() and len(graphs) == 1


# Random numbers and checkpoints.


def test_dropout_follows_the_seed_of_pytorch():
    function, x, state = compiled(lambda x: (F.dropout(x), F.dropout(x))), torch.ones(1000), gk.get_rng_state()
    draws = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(torch.stack([*function(x), *function(x)]))
    assert torch.equal(draws[0], draws[2])
    assert len(torch.cat(draws[:2]).unique(dim=0)) == 8 and abs(draws[0].mean() - 1) < 0.1
    assert gk.equal(gk.get_rng_state(), state)


@pytest.mark.parametrize("where", ["inside", "outside", "reentrant"])
def test_a_checkpoint_sees_the_same_mask_again(where):
    def block(x):
        return F.dropout(x * x) * x

    x = torch.ones(200, requires_grad=True)
    if where == "inside":
        y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    else:
        y = checkpoint(compiled(block), x, use_reentrant=where == "reentrant")
    y.sum().backward()
    assert set(y.tolist()) == {0, 2}
    assert_close(x.grad, 3 * y)


def test_checkpoints_save_only_what_enters_each():
    def function(x):
        for _ in range(3):
            x = checkpoint(lambda x: (x @ x).sin() @ x, x, use_reentrant=False)
        return x

    ours, saved = compiled(function), []
    check(ours, function, lambda: [(torch.randn(4, 4) / 2).requires_grad_()])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(torch.randn(4, 4, requires_grad=True))
    assert len(saved) == 3
