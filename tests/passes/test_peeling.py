"""A GEMM or a reduction whose loop is peeled still fuses with the elementwise ops around it."""

import numpy as np
import pytest
from ir_text import kernels, ops
from plans import arena_bytes, plan

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn

# No count of pieces divides the rows, and the matrix is beyond the cache.
ROWS, COLUMNS = 1031, 515


class Layers(nn.Module):
    """Two layers whose 201 columns fit no panel width, and what is done with them."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(100, 201), nn.Linear(100, 201), function

    def forward(self, x, other):
        return self.function(self.a(x), self.b(x), other)


def frozen(function):
    return gk.compile(Layers(function), freeze=True), (gk.randn(2, 3, 100), gk.randn(3, 201))


def assert_close(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours.double().numpy(), theirs.double().numpy(), rtol=1e-4, atol=1e-4)


@gk.no_grad()
def test_both_parts_of_a_gemm_have_its_epilogue():
    model, args = frozen(lambda a, b, other: F.gelu(a) + other)
    graph = plan(model, *args)
    assert ["contract" in kernel and "erf" in kernel for kernel in kernels(graph)] == [True, True]
    assert arena_bytes(graph) == 0


@gk.no_grad()
def test_the_cut_stops_before_a_value_that_is_needed_whole():
    model, args = frozen(lambda a, b, other: F.layer_norm(a + other, (201,)))
    assert ["contract" in kernel for kernel in kernels(plan(model, *args))] == [True, True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, other: [F.silu(a) * b],
        lambda a, b, other: [a, a.relu() + b],
        lambda a, b, other: [(a > other) | (b < 0)],
        lambda a, b, other: [a.relu().reshape(6, 201).exp().reshape(2, 603).sin()],
        lambda a, b, other: [a.tanh()[..., 7:] * 2, b.transpose(0, 2) + 1],
        lambda a, b, other: [a.softmax(-1) + b.sigmoid().sum(0)],
        lambda a, b, other: [a * (a @ other.t()).sum() + gk.arange(201)],
    ],
)
@gk.no_grad()
def test_peeled_gemms_agree_with_eager_mode(function):
    model, args = frozen(function)
    assert_close(model(*args), function(model.a(args[0]), model.b(args[0]), args[1]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: v @ x,
        lambda x, v: x.sum(0),
        lambda x, v: (x * v[:, None]).abs().amax(0),
        lambda x, v: (x > 3).any(0),
        lambda x, v: (x.sin().reshape(ROWS, 5, 103) * 2).mean(0),
    ],
)
def test_a_long_column_is_split_and_its_terms_are_never_stored(function):
    x, v = gk.randn(ROWS, COLUMNS), gk.randn(ROWS)
    graph = plan(function, x, v)
    assert 0 < arena_bytes(graph) < x.numel() * 4 // 10
    assert_close([gk.compile(function)(x, v)], [function(x.double(), v.double())])


def test_terms_that_others_read_are_not_cut():
    def function(x):
        doubled = x * 2
        return doubled - doubled.sum(0)

    graph = plan(function, gk.ones(ROWS, COLUMNS))
    assert ops(graph).count("sum") == 1 and arena_bytes(graph) <= COLUMNS * 4
