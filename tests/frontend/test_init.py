"""The initialisers fill with PyTorch's distributions, eager and compiled."""

import numpy as np
import pytest
from comparing import assert_same, outcome
from scipy import stats

import gradkiln as gk
from gradkiln.nn import init

FILLS = [
    ("xavier_uniform_", (40, 20, 5), (2.0,)),
    ("xavier_normal_", (40, 100), ()),
    ("kaiming_uniform_", (40, 20, 5), (5**0.5,)),
    ("kaiming_normal_", (80, 10, 5), (0, "fan_out", "relu")),
    ("trunc_normal_", (4000,), (1.0, 2.0, -1.0, 6.0)),
    ("trunc_normal_", (4000,), (0.0, 0.02)),
    ("orthogonal_", (4, 1000), (3,)),
    ("sparse_", (40, 100), (0.3, 2.0)),
]


@pytest.mark.parametrize(("name", "shape", "args"), FILLS)
def test_distributions_match_pytorch(name, shape, args):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    ours, theirs = (getattr(T.nn.init, name)(T.nn.Parameter(T.empty(shape)), *args).detach() for T in (gk, torch))
    assert stats.ks_2samp(ours.numpy().ravel(), theirs.numpy().ravel()).pvalue > 0.001
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.05)


def test_fixed_values_and_refusals_match_pytorch():
    def results(T):
        init = T.nn.init
        gains = [outcome(init.calculate_gain, name) for name in ("conv2d", "tanh", "relu", "selu", "leaky_relu", "x")]
        fills = [init.eye_(T.ones(2, 3)), init.dirac_(T.ones(6, 2, 3, 4), 2), init.dirac_(T.ones(2, 3, 3))]
        refusals = [outcome(fill, T.ones(3)) for fill in (init.eye_, init.orthogonal_, init.kaiming_normal_)]
        return gains, fills, refusals

    assert_same(results(gk), results(pytest.importorskip("torch")))


def test_compiled_fills_equal_eager_ones():
    def run(jit):
        gk.manual_seed(0)
        weights = [gk.nn.Parameter(gk.empty(shape)) for _, shape, _ in FILLS]
        jit(lambda: [getattr(init, name)(w, *args) for w, (name, _, args) in zip(weights, FILLS, strict=True)])()
        return weights

    assert_same(run(gk.compile), run(lambda function: function))


@pytest.mark.parametrize("shape", [(33, 33), (5, 2, 6), (12, 5)])
def test_orthogonal_weights_are_orthogonal(shape):
    matrix = init.orthogonal_(gk.empty(shape, dtype=gk.float64), 2).flatten(1).numpy()
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-12)


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (-100, 100), (4, 5)])
def test_trunc_normal_inverts_the_distribution_function(a, b):
    levels = gk.rand(1000, dtype=gk.float64, generator=gk.Generator()).numpy()
    drawn = init.trunc_normal_(gk.empty(1000, dtype=gk.float64), 0, 1, a, b, gk.Generator())
    np.testing.assert_allclose(drawn.numpy(), stats.truncnorm.ppf(levels, a, b), atol=1e-6)


def test_trunc_normal_refuses_a_tail_that_it_cannot_resolve():
    with pytest.raises(NotImplementedError, match="deviations"):
        init.trunc_normal_(gk.empty(3), a=9, b=10)
