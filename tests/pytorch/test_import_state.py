"""`from_torch`: parameters, buffers and copies of the module, against the PyTorch model."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from importing import ROUTES, assert_close, assert_same_state, module_of, ours, seeded_pytorch  # noqa: F401

import gradkiln as gk

torch = pytest.importorskip("torch")
nn, export = torch.nn, torch.export.export


class Tied(nn.Module):
    """Has every kind of state."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.again = self.norm
        self.unused = nn.ModuleList([nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 2)])
        self.scale = nn.Parameter(torch.rand(4), requires_grad=False)
        self.register_buffer("shift", torch.rand(4), persistent=False)
        self.offset = torch.rand(5)

    def forward(self, ids):
        hidden = self.norm(self.embed(ids) * self.scale + self.shift)
        with torch.no_grad():
            peak = hidden.amax()
        return self.head(hidden * peak) + self.offset + torch.tensor([1.0, 2, 3, 4, 5])


IDS = torch.tensor([1, 4, 2, 2])


def trainer(library, model):
    optimizer = library.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(ids):
        optimizer.zero_grad()
        loss = model(ids).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize("route", ["module", "file"])
def test_the_state_is_the_models_and_trains_as_it_does(route, tmp_path):
    model = Tied()
    imported = ROUTES[route](model, (IDS,), tmp_path)
    for listing in ("named_parameters", "named_buffers"):
        lists = [[(name, x.requires_grad) for name, x in getattr(m, listing)()] for m in (imported, model)]
        assert lists[0] == lists[1]
    assert imported.head.weight is imported.embed.weight and imported.training
    assert imported.unused[-1].weight.shape == (2, 1) and len(imported.unused[:2]) == 2
    eager, theirs = trainer(gk, imported), trainer(torch, model)
    compiled = gk.compile(eager)
    for step in (eager, compiled, compiled):
        assert_close(step(ours(IDS)), theirs(IDS))
    assert_same_state(imported, model)
    assert imported.unused[0].weight.grad is None and len(gk.debug.explain(compiled).traces) == 1


def test_a_functionalized_program_makes_its_writes(jit):
    def forward(self, x):
        x.mul_(2)
        return self.norm(x)

    model, x = module_of(forward, norm=nn.BatchNorm1d(3)), torch.randn(4, 3)
    imported, given = gk.from_torch(export(model, (x.clone(),)).run_decompositions({})), ours(x)
    assert_close(jit(imported)(given), model(x))
    assert_close(given, x)
    assert_same_state(imported, model)
    assert not imported.norm.running_mean.requires_grad


def test_weights_are_copies_with_their_strides_and_overlaps():
    whole = torch.rand(3, 4)
    model = module_of(lambda self, x: x * self.row + self.turned.t().view(-1).sum())
    model.row, model.turned = nn.Parameter(whole[1]), nn.Parameter(whole.t())
    imported, before = gk.from_torch(export(model, (torch.ones(4),))), whole.clone()
    assert_close(imported(gk.ones(4)), model(torch.ones(4)))
    imported.row.data.zero_()
    assert imported.turned.stride() == (1, 4) and not imported.turned[:, 1].any() and torch.equal(whole, before)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_other_floats(dtype):
    model, x = nn.Linear(3, 2).to(getattr(torch, dtype)), torch.randn(4, 3).to(getattr(torch, dtype))
    result = gk.from_torch(export(model, (x,)))(gk.tensor(x))
    assert result.dtype is getattr(gk, dtype)
    np.testing.assert_allclose(
        result.detach().double().numpy(), model(x).detach().double(), atol=torch.finfo(x.dtype).eps * 4
    )


def test_changes_that_the_graph_cannot_follow_are_refused(jit):
    original = gk.from_torch(export(Tied(), (IDS,)))
    with pytest.raises(NotImplementedError, match="from float32 to float64"):
        original.double()
    assert original.to("cpu").float().scale.dtype is gk.float32
    with pytest.raises(NotImplementedError, match="takes no calls or hooks"):
        original.head.register_forward_hook(print)
    for change, message in [
        (lambda m: m.norm.half(), r"weight was exported as float32\[4\], but is now float16\[4\]"),
        (lambda m: setattr(m, "head", gk.nn.Linear(4, 5)), "replacement of head"),
        (lambda m: setattr(m.head, "weight", gk.nn.Parameter(gk.ones(5, 4))), "are no longer tied"),
        (lambda m: setattr(m.head, "bias", None), "head.bias was exported as .*, but is now gone"),
    ]:
        imported = copy.deepcopy(original)
        call = jit(imported)
        call(ours(IDS))
        change(imported)
        with pytest.raises(RuntimeError, match=message):
            call(ours(IDS))


def test_copies_are_independent_and_need_no_pytorch(tmp_path):
    model = Tied()
    imported = gk.from_torch(model, (IDS,))
    twin = copy.deepcopy(imported)
    twin.embed.weight.data.zero_()
    assert twin.head.weight is twin.embed.weight and imported.head.weight.any()
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(imported))
    script = """if True:
        import pickle, sys
        sys.modules["torch"] = sys.modules["sympy"] = None
        import gradkiln as gk
        assert "gradkiln._pytorch.evaluation" not in sys.modules
        model, ids = pickle.loads(open("model.pickle", "rb").read()), gk.tensor([1, 4, 2, 2])
        gk.compile(lambda: model(ids).square().sum().backward())()
        gk.save([model.embed.weight.grad, model.eval()(ids).detach()], "results.gk")
        try:
            gk.from_torch("model.pt2")
        except ModuleNotFoundError as error:
            print(error)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "needs PyTorch; install gradkiln's extra [torch]" in done.stdout, done.stderr
    gradient, result = gk.load(tmp_path / "results.gk")
    model(IDS).square().sum().backward()
    np.testing.assert_allclose(gradient.numpy(), model.embed.weight.grad, rtol=1e-3, atol=1e-3)
    assert_close(result, model.eval()(IDS))


def test_members_are_found_as_in_containers():
    inner = module_of(lambda self, x: self.heads["a"](x) * self.scales[1])
    inner.heads, inner.scales = nn.ModuleDict({"a": nn.Linear(1, 2)}), nn.ParameterList([torch.ones(1), torch.ones(2)])
    imported = gk.from_torch(export(nn.Sequential(nn.ReLU(), inner), (torch.ones(1),)))
    assert imported[1].heads["a"].weight.shape == (2, 1) and imported[-1].scales[1].shape == (2,)


def test_writes_through_data():
    def assigning(self, x):
        self.scale.data = 2 * self.scale.data
        return x * self.scale

    scale, x = nn.Parameter(torch.ones(2)), torch.ones(2)
    imported = gk.from_torch(module_of(lambda self, x: x + self.scale.data.mul_(2), scale=scale), (x,))
    assert [imported(ours(x))[0].item() for _ in range(2)] == [3, 5] and scale.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match=r"assignment to \.data"):
        gk.from_torch(module_of(assigning, scale=scale), (x,))


def test_a_count_of_calls_is_warned_of_and_the_model_is_left_as_it_was():
    def forward(self, x):
        self.steps += self.training
        self.width = x.shape[0]
        return x * self.steps

    model = module_of(forward, steps=0, width=0).eval()
    with pytest.warns(UserWarning, match="change the number steps") as caught:
        gk.from_torch(model, (torch.ones(2),))
    assert len(caught) == 1 and model.steps == model.width == 0


def test_the_callers_modes_are_no_part_of_the_model():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with torch.inference_mode(), torch.autocast("cpu"):
        imported = gk.from_torch(model, (x.clone(),))
    result = imported(ours(x))
    assert_close(result, model(x))
    assert result.requires_grad
