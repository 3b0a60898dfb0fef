"""Imported models whose sizes come from data compile, and serve every count."""

import pytest
from importing import assert_close, module_of, ours, torch

import gradkiln as gk

F = torch.nn.functional
MASKS = [[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [0, 0, 1, 0, 0], [1, 1, 1, 1, 1]]


def counted(x, mask):
    count = mask.sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count] * torch.arange(count)[:, None] + x.new_ones(count, 1)


def assigned(x, mask):
    y = x.clone()
    y[mask] = x[mask] * 2
    return y


def runs(x, mask):
    rounded = x[mask].detach().round()
    values, inverse, counts = rounded.unique(return_inverse=True, return_counts=True)
    return torch.cat([values, inverse.flatten(), counts, mask.unique_consecutive(), mask.long().bincount()]) * x[0, 0]


MODELS = {
    "layer": lambda x, mask: F.linear(x[mask], x[:2]).softmax(-1) + x[mask, :2],
    "nonzero": lambda x, mask: x[mask.nonzero()[:, 0]].view(-1) * x.masked_select(mask[:, None]),
    "where": lambda x, mask: x[torch.where((x > 0) & mask[:, None])].sum(),
    "repeat_interleave": lambda x, mask: x.repeat_interleave(mask * 2, dim=0),
    "item": counted,
    "0-d index": lambda x, mask: torch.ops.aten.index(x.T.expand(2, 3, 5), [mask[1].long(), None, mask]),
    "assign": assigned,
    "unique": runs,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_compiled_model_has_pytorchs_results_and_gradients(name):
    model, x = module_of(lambda self, x, mask: MODELS[name](x, mask)), torch.randn(5, 3, requires_grad=True)
    compiled = gk.compile(gk.from_torch(model, (x, torch.tensor(MASKS[0]) > 0)))
    for mask in torch.tensor(MASKS) > 0:
        mine = ours(x).requires_grad_()
        got, want = compiled(mine, ours(mask)), model(x, mask)
        assert_close(got, want)
        assert_close(gk.autograd.grad(got.sum(), mine)[0], torch.autograd.grad(want.sum(), x)[0])
    assert len(gk.debug.explain(compiled).traces) == 1


def test_what_a_model_asserts_of_such_a_size_is_checked_by_each_call():
    def forward(self, x, mask):
        chosen = x[mask]
        torch._check(chosen.shape[0] >= 2)
        return chosen[1]

    x, masks = torch.randn(5, 3), torch.tensor(MASKS) > 0
    compiled = gk.compile(gk.from_torch(module_of(forward), (x, masks[0])))
    assert_close(compiled(ours(x), ours(masks[0])), x[2])
    with pytest.raises(RuntimeError, match=r">= 2.*the number of selected elements is 1"):
        compiled(ours(x), ours(masks[2]))
