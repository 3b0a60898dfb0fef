"""The tensors and the numbers that enter and leave a compiled function, at fixed sizes and at varying ones."""

import gc

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch_backend import LAYOUTS, check, check_training, compiled  # noqa: E402


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout(layout, dynamic):
    def function(x):
        return x * 2, x.sum(1)

    check(compiled(function, dynamic), function, lambda: [LAYOUTS[layout]()])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_views_among_the_outputs_share_memory_as_in_pytorch(requires_grad):
    def function(x):
        y = x.exp()
        return (
            y,
            y.T,
            y[1],
            x[:, ::2],
            x.sin()[1:, 0],
            x.cos().T,
            x.tanh()[:1].expand(5, 4),
            x + 0,
            x + 0,
            x.shape[0] + 1,
        )

    check(compiled(function, True), function, lambda: [torch.randn(3, 4, requires_grad=requires_grad)])


def test_outputs_belong_to_the_caller():
    function, x = compiled(lambda x: x + 1), torch.zeros(1 << 16)
    function(x)
    holders = [lambda y: y, lambda y: y[5:], lambda y: y.untyped_storage(), lambda y: y.numpy(), np.from_dlpack]
    for hold in holders:
        held = hold(function(x))
        for _ in range(3):
            function(x + 7)
        values = torch.empty(0).set_(held) if isinstance(held, torch.UntypedStorage) else torch.as_tensor(held)
        assert (values == 1).all()
    y = function(x)
    assert y.untyped_storage().nbytes() == y.nbytes and y._base is None
    assert y.resize_(1 << 17)[: 1 << 16].sum() == 1 << 16
    function(x).share_memory_()
    assert not any(function(x).is_shared() for _ in range(2))
    assert len({function(x).data_ptr() for _ in range(5)}) == 1


def test_memory_is_kept_from_the_second_call_until_a_reset():
    function, x = compiled(lambda x: x + 1), torch.zeros(1 << 16)
    first, second = (StorageWeakRef(function(x).untyped_storage()) for _ in range(2))
    assert first.expired() and not second.expired()
    torch.compiler.reset()
    gc.collect()
    assert second.expired()


# Sizes and numbers.


def test_one_program_serves_all_sizes(graphs):
    model = nn.Sequential(nn.Linear(6, 6), nn.GELU(), nn.LayerNorm(6))
    check_training(
        model,
        compiled(model, True),
        *(torch.randn(n, m, 6) for n, m in [(2, 3), (5, 4), (9, 17)]),
        atol=1e-4,
        rtol=1e-4,
    )
    assert len(graphs) == 2


def test_one_program_serves_a_growing_cache_whose_tensors_each_have_a_symbol(graphs):
    def function(new, keys, values):
        keys, values = torch.cat([keys, new], 2), torch.cat([values, new], 2)
        return F.scaled_dot_product_attention(new, keys, values), keys, values

    ours = compiled(function)
    for length in range(3, 7):
        check(ours, function, lambda: [torch.randn(1, 2, n, 8) for n in (1, length, length)])  # noqa: B023
    assert len(graphs) == 2


def test_numbers_are_inputs(graphs):
    def function(x, n, scale):
        return x * scale + n, x.sum() / x.shape[0] ** 0.5

    ours = compiled(function, True)
    for rows, n, scale in [(3, 4, 0.5), (6, 9, -2.5), (7, 2, 1e10)]:
        check(ours, function, lambda: [torch.randn(rows), n, scale])  # noqa: B023
    assert len(graphs) == 1
    for n in (-3, -8, 0, 1 << 50, (1 << 50) + 5, 6):
        check(ours, function, lambda: [torch.randn(5), n, 2.0])  # noqa: B023


def test_a_fact_that_dynamo_does_not_guard_is_checked():
    def function(x, shift):
        return x.roll(shift), F.avg_pool1d(x[None], 2, ceil_mode=True), x.var(correction=3)

    ours = compiled(function, True)
    for size, shift in [(7, 2), (8, 11), (4, -3), (9, 9), (7, 2)]:
        check(ours, function, lambda: [torch.randn(size), shift])  # noqa: B023
