"""Compiled functions that write to their inputs, which may share memory."""

import pytest

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_backend import LAYOUTS, check, compiled  # noqa: E402


@pytest.mark.parametrize("layout", ["transposed", "gaps and an offset", "channels last", "negated"])
def test_writes_to_inputs(layout):
    def function(x, y):
        x[1].mul_(2)
        y.copy_(x.sum())
        return x[1], x + 1

    ours = compiled(function, True)
    check(ours, function, lambda: [LAYOUTS[layout](), torch.zeros(3)])
    x = LAYOUTS[layout]()
    version = x._version
    ours(x, torch.zeros(3))
    assert x._version > version


SHARING = [(0, 6), (0, 2), (3, 1), (6, 0), (2, 2)]


@pytest.mark.parametrize("order", [SHARING, SHARING[1::-1] + SHARING[2:3]])
def test_inputs_that_overlap_only_in_some_calls(order):
    def function(x, y):
        x.add_(1)
        return x * y

    ours = compiled(function, False)
    for first, second in order:
        check(ours, function, lambda: [(base := torch.randn(12))[first : first + 4], base[second : second + 4]])  # noqa: B023


def test_a_view_of_an_input_that_overlaps_another():
    def function(x, y):
        y.add_(1)
        return x[1]

    def make():
        base = torch.randn(3, 3)
        return [base.T, base[1:]]

    with pytest.warns(UserWarning, match="returns a view of an input"):
        check(compiled(function, strict=False), function, make)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_new_overlap_beside_sizes_that_come_from_data():
    def function(x, y):
        x.add_(1)
        return y[y > 0].sum()

    ours = compiled(function, strict=False)
    with pytest.warns(UserWarning, match="gradkiln cannot compile") as caught:
        check(ours, function, lambda: [torch.randn(4), torch.randn(4)])
        check(ours, function, lambda: [(base := torch.randn(5))[1:], base[:4]])
    assert "in a new way" in str(caught[-1].message)


def test_interleaved_inputs_are_both_written():
    def function(x, y):
        x.add_(1)
        y.mul_(x)

    check(compiled(function), function, lambda: list(torch.randn(5, 2).unbind(1)))


def test_overlap_that_autograd_cannot_see_runs_in_pytorch():
    def function(x, y):
        x.add_(1)
        return x * y

    def make():
        return [x := torch.randn(4), torch.from_numpy(x.numpy())]

    with pytest.warns(UserWarning, match="another storage"):
        check(compiled(function, strict=False), function, make)
    with pytest.raises(NotImplementedError, match="another storage"):
        compiled(function)(*make())


def test_tensors_that_dynamo_guards_only_by_identity():
    state, key = torch.randn(3, 3), torch.randn(3, 3)
    torch._dynamo.mark_static_address(state, guard=True)
    table = {key: None}

    def function(x):
        state.add_(x[0].clone())
        return x * state + sum(table)

    ours, x = compiled(function), torch.randn(3, 3)
    for change in (state.neg_, state.t_, key.t_, state.t_):
        change()
        expected = state + x[0]
        assert_close((ours(x), state), (x * expected + key, expected))
    view, expected = state.view(3, 3), state + state[0]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(ours(view), expected * expected + key)
    state.data = state.double()
    with pytest.raises(RuntimeError, match=r"state.* as torch.float32\[3, 3\].*reset"):
        ours(x)


def test_a_bad_index_raises_and_writes_nothing():
    def function(count, table, indices):
        count.add_(1)
        return F.embedding(indices, table)

    count = torch.zeros(())
    with pytest.raises(IndexError, match=r"^embedding: index 3 .*test_writes\.py:\d+"):
        compiled(function)(count, torch.randn(3, 2), torch.tensor([1, 3]))
    assert count == 0
