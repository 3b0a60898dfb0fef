"""The translations of `torch.nn.functional`'s ops against PyTorch, by both routes: results, gradients and buffers."""

import copy
import os

import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

from pytorch_layers import FAMILIES, Family, trained  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 5e-2}
SHAPES = [(3, 4, 9, 7), (5, 4, 10, 12)]
VARIANTS = [(dtype, dynamic) for dtype in TOLERANCES for dynamic in (False, True)]


def cases(*usual):
    """Run each family in the usual variants, or in a sweep in all."""
    variants = VARIANTS if os.environ.get("GRADKILN_TEST_SWEEP") else usual
    return pytest.mark.parametrize(
        ("family", "dtype", "dynamic"),
        [
            pytest.param(family, dtype, dynamic, id=f"{family.__name__}-{str(dtype)[6:]}-{'dynamic' * dynamic}")
            for family in FAMILIES
            for dtype, dynamic in variants
        ],
    )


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


@cases((torch.float32, False))
def test_the_back_end_gives_pytorchs_results(family, dtype, dynamic):
    model = built(family, dtype)
    twin = copy.deepcopy(model)
    call = compiled(twin, dynamic)
    with torch._dynamo.config.patch(allow_rnn=True):
        for shape in SHAPES[: 1 + dynamic]:
            found = outcome(twin, call, images(model, shape, dtype))
            assert_same(found, outcome(model, model, images(model, shape, dtype)), dtype)


@cases((torch.float64, True), (torch.bfloat16, False))
def test_an_imported_model_gives_pytorchs_results(family, dtype, dynamic):
    model = built(family, dtype)
    sizes = [[dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)] * len(model)] if dynamic else None
    program = torch.export.export(copy.deepcopy(model), (images(model, SHAPES[0], dtype),), dynamic_shapes=sizes)
    imported = gk.from_torch(program)
    call = gk.compile(imported, dynamic=True) if dynamic else imported
    for shape in SHAPES[: 1 + dynamic]:
        found = outcome(imported, call, list(map(ours, images(model, shape, dtype))), ours)
        assert_same(found, outcome(model, model, images(model, shape, dtype)), dtype)
