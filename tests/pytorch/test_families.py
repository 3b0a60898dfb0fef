"""Models from `transformers` and `peft` give PyTorch's outputs and gradients, by both routes and wholly compiled."""

import copy

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from families import FAMILIES, randomized  # noqa: E402

pytestmark = [pytest.mark.table, pytest.mark.parametrize("name", FAMILIES)]


def batches(family):
    torch.manual_seed(1)
    return [family.batch(*sizes) for sizes in [(3, 7), (2, 11)][: 2 if family.varying else 1]]


def step(model, batch):
    """Return the tensors among a model's outputs, and backpropagate through all of them."""
    outputs = {key: value for key, value in model(**batch).items() if hasattr(value, "requires_grad")}
    sum((value * value).mean() for value in outputs.values()).backward()
    return {key: value.detach() for key, value in outputs.items()}


def observed(model, outputs):
    """Return all that a step has left, and clear the gradients."""
    gradients = {f"{path}.grad": p.grad for path, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return {key: np.array(x.detach().numpy()) for key, x in (outputs | gradients | dict(model.named_buffers())).items()}


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    noise = 1e-6 * max(abs(value).max() for key, value in theirs.items() if key.endswith(".grad"))
    for key, value in theirs.items():
        assert np.isfinite(value).all(), key
        # Softmax ignores the bias of its keys, whose gradient is then only rounding noise.
        is_noise = key.endswith(("key.bias.grad", "k_lin.bias.grad", "k_proj.bias.grad")) and abs(value).max() < noise
        tolerance = noise if is_noise else 1e-4 * abs(value).max()
        np.testing.assert_allclose(ours[key], value, rtol=0, atol=tolerance, err_msg=key, strict=True)


def test_every_weight_matters(name):
    model = randomized(FAMILIES[name])
    step(model, batches(FAMILIES[name])[0])
    idle = [path for path, p in model.named_parameters() if p.requires_grad and (p.grad is None or not p.grad.any())]
    # These two stand for inputs that pretraining masks.
    assert all(path.endswith(("mask_token", "masked_spec_embed")) for path in idle), idle


def test_the_back_end(name):
    family = FAMILIES[name]
    model = randomized(family)
    # A model's first call settles its configuration, which Dynamo cannot follow in one graph.
    model(**batches(family)[0])
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    compiled = torch.compile(twin, backend="gradkiln", fullgraph=True, options={"strict": True})
    for number, batch in enumerate(batches(family)):
        for key, axes in (family.varying or {}).items():
            torch._dynamo.mark_dynamic(batch[key], list(axes))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            outputs = step(compiled, batch)
        assert_same(observed(twin, outputs), observed(model, step(model, batch)))


def test_from_torch(name):
    family = FAMILIES[name]
    model, examples = randomized(family), batches(family)
    shapes = family.varying and {
        key: {axis: gk.aot.Dim(size, max=64) for axis, size in family.varying[key].items()} for key in examples[0]
    }
    imported = gk.from_torch(model, (), examples[0], dynamic_shapes=shapes)
    assert list(imported.state_dict()) == list(model.state_dict())
    compiled = gk.compile(step, dynamic=bool(shapes))
    for batch in examples:
        converted = {key: gk.tensor(x.numpy()) if torch.is_tensor(x) else x for key, x in batch.items()}
        assert_same(observed(imported, compiled(imported, converted)), observed(model, step(model, batch)))
    assert len(gk.debug.explain(compiled).traces) == 1
