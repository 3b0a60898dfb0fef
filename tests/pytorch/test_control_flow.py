"""PyTorch's `cond`, `while_loop` and `scan`: gradkiln's own mean the same, and both routes map them."""

import pytest
from hardening import interpreted, size_reports
from importing import assert_close, module_of, ours, seeded_pytorch  # noqa: F401

import gradkiln as gk

torch = pytest.importorskip("torch")
scan = pytest.importorskip("torch._higher_order_ops").scan

import torch_backend  # noqa: E402


def forward(self, x):
    y = torch.cond(x[0, 0] > 0, lambda x: self.one(x).sin(), lambda x: self.other(x) * x.shape[0], (x,))
    last, ys = scan(lambda carry, row: ((carry + self.one(row)).tanh(), carry * 2), torch.zeros(3), y, reverse=True)
    count, grown = torch.while_loop(lambda i, w: w.abs().sum() < 50, lambda i, w: (i + 1, w * 2), (x.new_zeros(()), x))
    return last, ys, grown + count


def in_python(self, x):
    y, carry, ys = self.one(x).sin() if x[0, 0] > 0 else self.other(x) * x.shape[0], torch.zeros(3), []
    for row in y.flip(0):
        carry, ys = (carry + self.one(row)).tanh(), [carry * 2, *ys]
    count = 0
    while x.abs().sum() < 50:
        count, x = count + 1, x * 2
    return carry, torch.stack(ys), x + count


def model():
    return module_of(forward, one=torch.nn.Linear(3, 3), other=torch.nn.Linear(3, 3))


def expectations(model):
    """Yield inputs, each with its results and gradients. PyTorch gives the branch that is not taken zeros."""
    for length, sign in ((4, 1), (6, -1), (3, 1)):
        x = torch.randn(length, 3)
        x[0, 0] = sign
        results = in_python(model, x)
        yield x, [*results, *torch.autograd.grad(loss_of(results), [*model.parameters()], materialize_grads=True)]


def loss_of(results):
    return results[0].sum() + results[1].square().sum()


def test_from_torch():
    theirs = model()
    dims = ({0: torch.export.Dim("n", min=2)},)
    imported = gk.from_torch(torch.export.export(theirs, (torch.ones(4, 3),), dynamic_shapes=dims))
    compiled = gk.compile(imported, dynamic=True)
    for x, expected in expectations(theirs):
        for function in (imported, compiled):
            results = function(ours(x))
            grads = gk.autograd.grad(loss_of(results), [*imported.parameters()])
            for a, b in zip((*results, *grads), expected, strict=True):
                assert_close(a, b)


def test_a_branch_on_a_size_keeps_both_ways():
    theirs = module_of(lambda self, x: torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,)))
    program = torch.export.export(theirs, (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n", min=2)},))
    imported = gk.from_torch(program)
    compiled = gk.compile(lambda x: imported(x), dynamic=True)
    with interpreted():
        for length in (3, 7):
            assert_close(compiled(gk.ones(length)), theirs(torch.ones(length)))
    assert len(size_reports(compiled)) == 1


def test_a_carried_integer_and_a_buffer_that_a_branch_writes():
    def forward(self, x):
        count, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2 + i), (0, x))
        return torch.cond(y.sum() > 0, lambda y: y + self.seen.add_(1), lambda y: y - 1, (y * count,))

    theirs = module_of(forward, seen=torch.nn.Buffer(torch.zeros(2)))
    with torch.no_grad():
        imported = gk.from_torch(torch.export.export(theirs, (torch.ones(2),)))
    with interpreted():
        for function, seen in ((imported, 1), (gk.compile(imported), 2)):
            assert function(gk.ones(2)).tolist() == [36 + seen] * 2
            assert function(-gk.ones(2)).tolist() == [-13] * 2
            assert imported.seen.tolist() == [seen] * 2


def test_the_back_end_compiles_them_whole():
    theirs = model()
    compiled = torch_backend.compiled(theirs, dynamic=True)
    for x, expected in expectations(theirs):
        results = compiled(x)
        torch.testing.assert_close([*results, *torch.autograd.grad(loss_of(results), [*theirs.parameters()])], expected)


def test_the_back_end_draws_in_a_branch():
    compiled = torch_backend.compiled(lambda x: torch.cond(x.sum() > 0, torch.rand_like, torch.zeros_like, (x,)))
    assert not compiled(-torch.ones(9)).any() and len({*compiled(torch.ones(9)).tolist()}) == 9


def test_scan_lays_out_its_outputs_as_pytorch_does():
    def step(carry, row):
        return carry + row["x"].sum(), (row["x"] * carry, carry * 2)

    x = torch.randn(2, 3, 4)
    expected = scan(step, torch.ones(()), {"x": x}, dim=-2, reverse=True)
    actual = gk.scan(step, gk.ones(()), {"x": ours(x)}, dim=-2, reverse=True)
    for a, b in zip((actual[0], *actual[1]), (expected[0], *expected[1]), strict=True):
        assert_close(a, b)
