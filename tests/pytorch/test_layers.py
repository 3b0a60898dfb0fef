"""The translations of `torch.nn.functional`'s ops against PyTorch, by both routes: results, gradients and buffers."""

import copy
import itertools
import os

import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

from pytorch_layers import FAMILIES, Family, normalizations, trained  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")

# Even in float64, PyTorch's gradient of `hardsigmoid` is a float32 sixth.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.bfloat16: 5e-2}
SHAPES = [(3, 4, 9, 7), (5, 4, 10, 12)]


def cases(*usual):
    """Run each family at fixed sizes in the usual dtypes, and one narrow and symbolic. A sweep runs every variant."""
    chosen = [(family, dtype, False) for family in FAMILIES for dtype in usual] + [
        (normalizations, torch.bfloat16, True)
    ]
    if os.environ.get("GRADKILN_TEST_SWEEP"):
        chosen = list(itertools.product(FAMILIES, TOLERANCES, (False, True)))
    names = [
        f"{family.__name__}-{str(dtype)[6:]}-{'dynamic' if dynamic else 'fixed'}" for family, dtype, dynamic in chosen
    ]
    return pytest.mark.parametrize(("family", "dtype", "dynamic"), chosen, ids=names)


def built(family, dtype):
    torch.manual_seed(0)
    return Family(family()).to(dtype)


def images(model, shape, dtype):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for _ in model]


def outcome(model, call, inputs, convert=lambda tensor: tensor):
    """Return the results, the gradients and the buffers by name. `convert` makes a tensor the model's kind."""
    found, generator, loss = {}, torch.Generator().manual_seed(2), 0
    for row, results in enumerate(call(inputs)):
        for place, result in enumerate(tree_leaves(results)):
            found[f"result {place} of row {row}"] = result
            direction = convert(torch.randint(1, 5, tuple(result.shape), generator=generator))
            loss = loss + (result * direction).double().sum()
    model.zero_grad()
    loss.backward()
    found |= {f"gradient of row {row}": x.grad for row, x in enumerate(inputs)}
    return found | {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())


def assert_same(found, expected, dtype):
    assert found.keys() == expected.keys()
    for name, want in expected.items():
        got = found[name] if found[name] is None else torch.from_dlpack(found[name].detach())
        scale = 0 if want is None else max(float(want.detach().abs().max()), 1) * want.is_floating_point()
        atol = TOLERANCES[dtype] * scale
        torch.testing.assert_close(got, want, rtol=0, atol=atol, msg=lambda text, name=name: f"{name}: {text}")


def compiled(model, dynamic=False):
    torch.compiler.reset()
    return torch.compile(model, backend="gradkiln", fullgraph=True, dynamic=dynamic, options={"strict": True})


def ours(tensor):
    return gk.from_dlpack(tensor.detach().clone()).requires_grad_(tensor.requires_grad)


@cases(torch.float32)
def test_the_back_end_gives_pytorchs_results(family, dtype, dynamic):
    model = built(family, dtype)
    twin = copy.deepcopy(model)
    call = compiled(twin, dynamic)
    with torch._dynamo.config.patch(allow_rnn=True):
        for shape in SHAPES[: 1 + dynamic]:
            found = outcome(twin, call, images(model, shape, dtype))
            assert_same(found, outcome(model, model, images(model, shape, dtype)), dtype)


@cases(torch.float64, torch.bfloat16)
def test_an_imported_model_gives_pytorchs_results(family, dtype, dynamic):
    model = built(family, dtype)
    sizes = [[dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)] * len(model)] if dynamic else None
    program = torch.export.export(copy.deepcopy(model), (images(model, SHAPES[0], dtype),), dynamic_shapes=sizes)
    imported = gk.from_torch(program)
    call = gk.compile(imported, dynamic=True) if dynamic else imported
    for shape in SHAPES[: 1 + dynamic]:
        found = outcome(imported, call, list(map(ours, images(model, shape, dtype))), ours)
        assert_same(found, outcome(model, model, images(model, shape, dtype)), dtype)


@pytest.mark.parametrize("route", ["back end", "imported"])
def test_narrow_floats_are_normalised_with_float32_parameters(route):
    torch.manual_seed(0)
    layers = {
        "batch": nn.BatchNorm2d(4),
        "fixed": nn.BatchNorm2d(4).eval(),
        "layer": nn.LayerNorm(7),
        "group": nn.GroupNorm(2, 4),
    }
    model = trained(Family(layers))

    def inputs():
        # A mean that is rounded to bfloat16 would spoil the gradients of these.
        return [(x.detach() + 30).requires_grad_() for x in images(model, SHAPES[0], torch.bfloat16)]

    twin = copy.deepcopy(model)
    if route == "back end":
        found = outcome(twin, compiled(twin), inputs())
    else:
        imported = gk.from_torch(torch.export.export(twin, (inputs(),)))
        found = outcome(imported, imported, list(map(ours, inputs())), ours)
    assert_same(found, outcome(model, model, inputs()), torch.bfloat16)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_inference_give_pytorchs_results(norm_first):
    torch.manual_seed(0)
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation=activation, batch_first=True, norm_first=norm_first)
    own, padding = layer.self_attn, torch.arange(9) >= torch.tensor([[9], [4], [0]])
    projections = own.in_proj_weight, own.in_proj_bias, own.out_proj.weight, own.out_proj.bias
    others = [
        p for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in trained(part).parameters()
    ]
    mask, mask_type = (torch.randn(3, 2, 9, 9).relu(), 2) if norm_first else (padding, 1)

    def function(x):
        settings = norm_first, norm_first, 1e-5
        encoded = torch._transformer_encoder_layer_fwd(x, 8, 2, *projections, *settings, *others, mask, mask_type)
        return encoded, torch._native_multi_head_attention(
            x, x * 2, x, 8, 2, *projections, mask, True, norm_first, mask_type
        )

    x = torch.randn(3, 9, 8)
    with torch.no_grad():
        torch.testing.assert_close(compiled(function)(x), function(x), rtol=1e-4, atol=1e-4, equal_nan=True)


def test_dropout_keeps_the_expectation_and_its_gradient_has_the_same_mask():
    layers = nn.ModuleList([nn.Dropout(0.25), nn.Dropout2d(0.25)])
    x = torch.ones(2, 64, 64, 2, 2, requires_grad=True)
    y = compiled(lambda x: torch.stack([layer(part) for layer, part in zip(layers, x, strict=True)]))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.mean((1, 2, 3, 4)).tolist() == pytest.approx([1, 1], abs=0.04)
    assert [bool((part == part[..., :1, :1]).all()) for part in y] == [False, True]
