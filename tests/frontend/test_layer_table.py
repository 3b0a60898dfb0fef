"""Every layer and loss of the table: against PyTorch, and compiled against eager."""

import inspect

import numpy as np
import pytest
from comparing import assert_same, plain
from layer_table import GROUPS, MISTAKES, ROWS, floats, observe, set_up

import gradkiln as gk
from gradkiln import nn

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:LSTM with projections", "ignore:.*weight_norm"
)


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def share_state(theirs, ours):
    """Move their parameters off the zeros and ones that would hide a mistake, and load them."""
    for parameter in theirs.parameters():
        parameter.data += parameter.new_tensor(floats(*parameter.shape, scale=0.25))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: gk.tensor(value.numpy()) for key, value in theirs.state_dict().items()})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@each(ROWS)
def test_values_and_gradients_match_pytorch(torch, row, dtype):
    theirs, ours = set_up(torch, row, dtype), set_up(gk, row, dtype)
    if isinstance(ours[0], nn.Module):
        share_state(theirs[0], ours[0])
    modes = [False] if row.random else [True, False]
    assert_same(observe(gk, *ours, modes), observe(torch, *theirs, modes))


@each(ROWS)
def test_float16_is_kept(row):
    results = set_up(gk, row, "float16")[1]()
    tensors = [*results[0], *results[1]] if isinstance(results, tuple) else results
    assert {tensor.dtype for tensor in tensors} in ({gk.float16}, {gk.int64})


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.table
def test_compiled_equals_eager(group):
    def run(jit):
        gk.manual_seed(0)
        targets, steps = zip(*(set_up(gk, row, "float32") for row in GROUPS[group]), strict=True)
        results = jit(lambda: [step() for step in steps])()
        states = [dict(target.state_dict()) if isinstance(target, nn.Module) else {} for target in targets]
        return plain(list(zip(results, states, strict=True)))

    for row, got, want in zip(GROUPS[group], run(gk.compile), run(lambda step: step), strict=True):
        assert_same(got, want, where=row.name)


@each(MISTAKES)
def test_mistakes_raise_what_pytorch_raises(torch, row):
    # A slip in the table would be a TypeError or an AttributeError in both.
    with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)) as theirs:
        set_up(torch, row, "float32")[1]()
    with pytest.raises(theirs.type) as ours:
        set_up(gk, row, "float32")[1]()
    assert ours.type is theirs.type


def parameters_of(function):
    """Return the names, kinds and defaults, or None if PyTorch does not say."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return None
    if [parameter.name for parameter in parameters][-2:] == ["args", "kwargs"]:
        return None
    return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in parameters]


@pytest.mark.parametrize("path", ["", "functional", "init", "utils"])
def test_signatures_match_pytorch(torch, path):
    ours, theirs = (getattr(module, path) if path else module for module in (nn, torch.nn))
    pairs = {name: (getattr(ours, name), getattr(theirs, name)) for name in ours.__all__}
    for name, (a, b) in list(pairs.items()):
        if isinstance(a, type):
            pairs[name] = (a, b) if name == "Parameter" else (a.__init__, b.__init__)
            if "forward" in vars(b) and name not in ("Module", "RNNBase"):
                pairs[f"{name}.forward"] = a.forward, b.forward
    wanted = {name: found for name, (_, b) in pairs.items() if callable(b) and (found := parameters_of(b))}
    assert wanted and {name: parameters_of(pairs[name][0]) for name in wanted} == wanted


@pytest.mark.parametrize(
    "build",
    [
        lambda nn: nn.LSTM(40, 50),
        lambda nn: nn.GRUCell(40, 200),
        lambda nn: nn.Sequential(nn.Conv2d(8, 200, 3, groups=2), nn.ConvTranspose1d(8, 200, 3)),
        lambda nn: nn.MultiheadAttention(600, 2, kdim=30, add_bias_kv=True),
        lambda nn: nn.Transformer(256, 2, 1, 1, 300),
        lambda nn: nn.Sequential(nn.PReLU(), nn.GroupNorm(1, 2), nn.RMSNorm(2), nn.BatchNorm3d(2)),
    ],
)
def test_initial_weights_are_spread_as_pytorchs(torch, build):
    for (key, ours), theirs in zip(build(nn).state_dict().items(), build(torch.nn).state_dict().values(), strict=True):
        np.testing.assert_allclose(*(np.mean(t.numpy() ** 2) ** 0.5 for t in (ours, theirs)), rtol=0.15, err_msg=key)
