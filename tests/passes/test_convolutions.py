"""Which algorithm and which schedule a convolution gets, and that each agrees with eager mode."""

from unittest import mock

import numpy as np
import pytest
from hardening import hardened
from ir_text import ops
from plans import plan

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.codegen.cpu import backend
from gradkiln.ir.op import IRError
from gradkiln.ir.ops import OPS, winograd
from gradkiln.ir.types import F32, TensorType


def winograd_positions(graph):
    """Return the positions in a transformed tile, for each transform of an image or of filters."""
    transforms = [node for node in graph.nodes if node.op.name == "separable_contract" and node.attrs["depth"] == 2]
    return [node.types[0].shape[0] for node in transforms]


def assert_near_float64(compiled, function, *tensors):
    for got, want in zip(compiled(*tensors), function(*(x.double() for x in tensors)), strict=True):
        assert np.abs(got.numpy() - want.numpy()).max() < 2e-5 * want.abs().max().item()


@pytest.mark.parametrize(
    ("channels", "size", "freeze", "positions"),
    [(128, 28, True, [36]), (8, 28, True, []), (128, 3, True, []), (384, 7, True, [16]), (384, 7, False, [])],
)
def test_winograd_is_chosen_for_many_channels_and_tiles(channels, size, freeze, positions):
    layer = gk.compile(nn.Conv2d(channels, channels, 3, padding=1), freeze=freeze)
    with gk.no_grad():
        assert winograd_positions(plan(layer, gk.ones(1, channels, size, size))) == positions


def with_image_gradient(x, w):
    x = x.detach().requires_grad_()
    y = F.conv2d(x, w, padding=(1, 2))
    return y.detach(), *gk.autograd.grad(y, x, y.detach())


def test_winograd_agrees_with_float64_forward_and_backward():
    x, w = gk.randn(2, 128, 19, 22), gk.randn(144, 128, 3, 3)
    graph = plan(with_image_gradient, x, w)
    assert winograd_positions(graph) == [36] * 4 and ops(graph).count("contract") == 2
    assert_near_float64(gk.compile(with_image_gradient), with_image_gradient, x, w)


@pytest.mark.parametrize(("side", "channels", "features"), [(2, 19, 96), (2, 1, 1), (4, 3, 21)])
def test_each_tile_of_winograd_serves_any_channels(side, channels, features):
    x, w = gk.randn(2, channels, 5, 6), gk.randn(features, channels, 3, 3)
    with mock.patch.object(winograd, "best_side", return_value=side), hardened():
        assert_near_float64(gk.compile(with_image_gradient), with_image_gradient, x, w)


def test_a_factor_that_does_not_fit_is_refused():
    operands = [TensorType(F32, (4, 1, 9)), TensorType(F32, (1, 5, 9))]
    assert OPS["separable_contract"].result_types(operands, {"depth": 1, "factor": (1.0,) * 6})[0].shape == (4, 5)
    with pytest.raises(IRError, match="Kronecker square"):
        OPS["separable_contract"].result_types(operands, {"depth": 1, "factor": (1.0,) * 5})


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "dtype", "within_network"),
    [(5, 2, 1, gk.float64, True), (4, 1, 1, gk.bfloat16, True), (4, 1, 2, gk.float32, False)],
)
def test_depthwise_windows_share_their_loads(kernel, stride, dilation, dtype, within_network):
    def block(x, w):
        x = x.permute(0, 3, 1, 2).abs() if within_network else x
        return F.silu(F.conv2d(x, w, None, stride, kernel // 2, dilation, groups=20))

    x, w = gk.randn(1, 20, 11, 20).to(dtype), gk.randn(20, 1, kernel, kernel).to(dtype)
    with mock.patch.object(backend, "emit_stencil", wraps=backend.emit_stencil) as emit, hardened():
        got = gk.compile(block)(x, w)
    assert emit.called
    want = block(x.double(), w.double()).numpy()
    tolerance = 2e-2 if dtype is gk.bfloat16 else 1e-5
    np.testing.assert_allclose(got.double().numpy(), want, tolerance, tolerance)


def test_the_gradient_of_a_depthwise_filter_does_not_drift():
    def gradient(x, w):
        w = w.detach().requires_grad_()
        y = F.conv2d(x.permute(0, 3, 1, 2).abs(), w, groups=17)
        return gk.autograd.grad(y, w, x[:, 2:, 2:].permute(0, 3, 1, 2))[0]

    x, w = gk.full((2, 402, 13, 17), 0.1), gk.ones(17, 1, 3, 3)
    with mock.patch.object(backend, "emit_stencil", wraps=backend.emit_stencil) as emit:
        got = gk.compile(gradient)(x, w)
    assert emit.called
    np.testing.assert_allclose(got.numpy(), gradient(x.double(), w.double()).numpy(), 5e-7)
