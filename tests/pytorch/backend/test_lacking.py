"""What gradkiln leaves to PyTorch, and the options."""

import pytest

from gradkiln._pytorch.operators.record import OPERATORS

torch = pytest.importorskip("torch")
from torch.testing import assert_close  # noqa: E402
from torch_backend import check, compiled  # noqa: E402


@torch.library.custom_op("gradkiln_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    # Not in the strides that it promises.
    return (x * 2).T.contiguous().T


twice.register_fake(torch.empty_like)


def test_a_lacking_op_runs_in_pytorch_between_few_parts(graphs):
    def function(x, state):
        a, b = twice(x.sin()), twice(x.cos().T)
        old = twice(state)
        state.add_(1)
        return old.sum() + (a.exp() + b.T).flatten()

    ours = compiled(function, strict=False)
    with pytest.warns(UserWarning, match=r"twice.*test_lacking\.py") as caught:
        for rows in (3, 5, 6):
            check(ours, function, lambda: [torch.randn(rows, 4), torch.randn(rows, 4)])  # noqa: B023
    assert len(caught) == 1 and len(graphs) == 4


def test_strict_lists_all_that_is_lacking_in_both_directions():
    with pytest.raises(RuntimeError, match=r"_fft_r2c.*twice.*_fft_c2c"):
        compiled(lambda x: torch.fft.rfft(x).abs() * twice(x.detach()).sum())(torch.randn(2048, requires_grad=True))


@pytest.mark.filterwarnings("ignore:gradkiln cannot compile")
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_and_numbers_that_come_from_data():
    def function(x):
        picked = x.exp()[x > 0]
        return torch.cat([picked, picked]).sin() * x.sum().item(), x.new_ones((x > 0).sum().item() + 1)

    ours = compiled(function, strict=False)
    for values in ([1.0, -2, 3, 4], [-1.0, -1, -1, -2], [-1.0, 2, -3, -4], [1.0, 2, 3, 4]):
        check(ours, function, lambda: [torch.tensor(values, requires_grad=True)])  # noqa: B023


def test_a_part_that_is_refused_while_it_is_recorded(monkeypatch):
    def refuse(x):
        raise NotImplementedError("not at these sizes")

    monkeypatch.setitem(OPERATORS, "sin", OPERATORS["sin"]._replace(translate=refuse))
    with pytest.warns(UserWarning, match="sin.*not at these sizes"):
        check(
            compiled(lambda x: x.sin() * x.shape[0], True, strict=False),
            lambda x: x.sin() * 3,
            lambda: [torch.randn(3)],
        )
    with pytest.raises(NotImplementedError, match="not at these sizes"):
        compiled(lambda x: x.sin() + 1)(torch.randn(3))


@pytest.mark.filterwarnings("ignore:gradkiln cannot compile")
def test_control_flow_and_custom_ops_that_write():
    @torch.library.custom_op("gradkiln_tests::halve_", mutates_args=["x"])
    def halve_(x: torch.Tensor) -> None:
        x.div_(2)

    def function(x):
        before = x + 1
        halve_(x)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (before,)) * x

    ours = compiled(function, strict=False)
    for sign in (1, -1):
        x = torch.full((3,), 2.0 * sign)
        assert_close(ours(x), sign * (torch.sin if sign > 0 else torch.cos)(torch.full((3,), 2.0 * sign + 1)))
        assert (x == sign).all()


def test_other_devices_and_subclasses():
    from torch.testing._internal.two_tensor import TwoTensor

    with pytest.warns(UserWarning, match="meta"):
        y, z = compiled(lambda x, y: (x + 1, y + 1), strict=False)(torch.ones(3, device="meta"), torch.ones(3))
    assert y.is_meta and z.tolist() == [2, 2, 2]
    pair = compiled(lambda x: x * 2)(TwoTensor(torch.ones(2), torch.zeros(2)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([2, 2], [0, 0])


def test_options_and_modes():
    x = torch.ones(2)
    assert torch.compile(lambda x: x + 1, backend="gradkiln", mode="max-autotune")(x).tolist() == [2, 2]
    for settings, message in [
        ({"mode": "fastest"}, "mode 'fastest'"),
        ({"options": {"freezing": True}}, "no option 'freezing'.*freeze and strict"),
        ({"options": {"freeze": "no"}}, "True or False"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.compile(lambda x: x + 2, backend="gradkiln", **settings)(x)
