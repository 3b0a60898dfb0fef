"""`from_torch`: the module's state, arguments, results, sizes and modes, against the PyTorch model."""

import collections
import copy
import dataclasses
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")
nn, Dim, export = torch.nn, torch.export.Dim, torch.export.export

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Report:
    loss: object = None
    scores: object = None
    extra: object = None


torch.export.register_dataclass(Report, serialized_type_name="no_such_package.Report")


@pytest.fixture(autouse=True)
def seeded_pytorch():
    torch.manual_seed(0)


def module_of(forward, **members):
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def ours(x):
    return gk.tensor(x.detach().numpy())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-6, strict=True)


def assert_same_state(imported, model):
    assert list(imported.state_dict()) == list(model.state_dict())
    for key, value in model.state_dict().items():
        assert_close(imported.state_dict()[key], value)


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


def from_file(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return gk.from_torch(folder / "model.pt2")


ROUTES = {
    "module": lambda model, args, _: gk.from_torch(model, args),
    "strict": lambda model, args, _: gk.from_torch(export(model, args, strict=True)),
    "file": lambda model, args, folder: from_file(export(model, args), folder),
}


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


@pytest.fixture(scope="module")
def nested():
    def forward(self, x, pair, scale=2.0, mask=None, *, more, flag=True):
        y = (x + pair[0] - pair[1]["a"] + more.scores) * scale
        return Report(y.sum(), {"pair": Pair(y, [y + 1, None, 3]), "peak": y.max(0), "shape": y.shape})

    x = torch.ones(2)
    return gk.from_torch(module_of(forward), (x, (x, {"a": x, "b": "text"})), {"scale": 3.0, "more": Report(scores=x)})


def test_arguments_are_nested_and_named_as_in_the_model(nested, jit):
    x, pair, more = (
        gk.tensor([1.0, 2]),
        [gk.ones(2), {"b": "text", "a": gk.zeros(2)}],
        Report(scores=gk.full((2,), 5.0)),
    )
    call = jit(nested)
    for result in (
        call(x, pair, 3.0, more=more),
        call(more={"scores": more.scores}, scale=3.0, pair=pair, x=x, mask=None, flag=True),
    ):
        assert result.loss.item() == 45 and result.loss is result["loss"] is result[0] and result.extra is None
        assert list(result) == ["loss", "scores"] and repr(result).startswith("Report(loss=tensor(45.")
        low, high = pair_of_results = result[-1]["pair"]
        assert low is pair_of_results.low and high[0].tolist() == [22, 25] and high[1:] == [None, 3]
        assert result.scores["peak"].indices.item() == 1 and result.scores["shape"].numel() == 2
        assert pickle.loads(pickle.dumps(result)).scores["pair"].low.tolist() == [21, 24]


def test_an_iterable_that_export_does_not_know_becomes_tuples():
    class Cache:
        def __init__(self, x):
            self.x = x

        def __iter__(self):
            yield self.x + 1, None

    imported = gk.from_torch(module_of(lambda self, x: Report(extra=Cache(x))), (torch.ones(1),))
    ((keys, window),) = imported(gk.ones(1)).extra
    assert keys.item() == 2 and window is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale": 2.0}, ValueError, "scale was fixed at export as 3.0, but is 2.0"),
        ({"scale": ...}, TypeError, "'scale' is missing"),
        ({"flag": False}, TypeError, r"arguments \(x, pair, scale, more\), but 'flag' is none of them"),
        ({"mask": gk.ones(2)}, TypeError, "'mask' is none of them"),
        ({"x": gk.ones(2).double()}, TypeError, "expected x to be float32, as at export, but got float64"),
        ({"x": gk.ones(2, 1)}, ValueError, r"expected x to have 1 dimensions, but got shape \[2, 1\]"),
        ({"x": gk.ones(3)}, ValueError, r"x.shape\[0\] was fixed at export as 2, but is 3"),
        ({"x": torch.ones(2)}, TypeError, "expected x to be a Tensor, but got a PyTorch tensor"),
        ({"pair": [gk.ones(2)]}, TypeError, "expected pair to be a sequence of 2, as at export, but got list of 1"),
        ({"pair": [gk.ones(2), {"a": gk.ones(2)}]}, TypeError, r"pair\[1\] to be a dict with the keys \['a', 'b'\]"),
        ({"pair": [gk.ones(2), {"a": gk.ones(2), "b": ""}]}, ValueError, r"pair\[1\]\['b'\] was fixed at export"),
        ({"more": Report(gk.ones(2), gk.ones(2))}, TypeError, r"but got the keys \['loss', 'scores'\]"),
    ],
)
def test_a_call_unlike_the_export_is_refused(nested, change, error, message):
    x = gk.ones(2)
    good = {"x": x, "pair": (x, {"a": x, "b": "text"}), "scale": 3.0, "more": {"scores": x}}
    with pytest.raises(error, match=message):
        nested(**{name: value for name, value in (good | change).items() if value is not ...})


def test_keywords_of_a_program_cannot_be_given_by_position():
    model = module_of(lambda self, a, b: a - b)
    imported = gk.from_torch(export(model, (), {"b": torch.ones(1), "a": torch.ones(1)}))
    assert imported(a=gk.ones(1), b=gk.zeros(1)).item() == 1
    with pytest.raises(TypeError, match="2 were given by position, and only 0 can be"):
        imported(gk.ones(1), gk.zeros(1))


def test_one_example_for_two_arguments():
    model, x = module_of(lambda self, a, b: a - b), torch.ones(2)
    assert gk.from_torch(model, (x, x))(gk.ones(2), gk.zeros(2)).tolist() == [1, 1]
    with pytest.warns(UserWarning, match="a and b were one tensor at export") as caught:
        gk.from_torch(export(model, (x, x)))
    assert caught[-1].filename == __file__


@pytest.mark.parametrize("dim", [Dim, gk.aot.Dim])
def test_sizes_vary_within_their_ranges(dim, jit):
    model = module_of(lambda self, x, y, n: x.sum(0) * y.shape[0] + y[1::2].sum() * n)
    rows, half = dim("rows", max=9), dim("half", min=3)
    shapes = ({0: rows}, {0: 2 * half + 1, 1: rows}, dim.DYNAMIC)
    imported = gk.from_torch(model.eval(), (torch.ones(4, 2), torch.ones(9, 4), 5), dynamic_shapes=shapes)
    call = jit(imported)
    for count, length, n in [(9, 7, 2), (5, 21, 3), (1, 9, 4), (0, 11, 0)]:
        x, y = torch.randn(count, 2), torch.randn(length, count)
        assert_close(call(ours(x), ours(y), n), model(x, y, n))
    for x, y, message in [
        ((10, 2), (7, 10), r"exported for x.shape\[0\] of at most 9, but it is 10"),
        ((3, 2), (5, 3), r"exported for y.shape\[0\] of at least 7, but it is 5"),
        ((3, 2), (8, 3), r"y.shape\[0\] must be 1 more than a multiple of 2, but is 8"),
        ((3, 2), (7, 4), r"y.shape\[1\] must be 3 to go with x.shape\[0\], but is 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(gk.ones(x), gk.ones(y), 1)


def test_the_model_decides_only_the_ends_that_gradkilns_dim_leaves_open():
    model, args = module_of(lambda self, x: x + self.table[: x.shape[0]], table=torch.ones(8)), (torch.ones(3),)
    imported = gk.from_torch(model, args, dynamic_shapes=({0: gk.aot.Dim("the length")},))
    assert imported(gk.ones(8)).tolist() == [2] * 8
    with pytest.raises(ValueError, match="at most 8, but it is 9"):
        imported(gk.ones(9))
    with pytest.raises(RuntimeError, match=r"n = Dim\('n', max=8\)"):
        gk.from_torch(model, args, dynamic_shapes=({0: gk.aot.Dim("n", max=9)},))


@pytest.mark.parametrize("strict", [False, True])
def test_what_python_decided_from_sizes_is_checked(strict, tmp_path):
    def forward(self, *xs):
        a, b = xs[0].shape[0], xs[1]["k"].shape[0]
        return xs[0] + 1 if a % 3 == 1 and max(a, b) - 2 != 8 and a / b < 1.5 else xs[0]

    args, shapes = (torch.ones(4), {"k": torch.ones(5)}), (({0: Dim.AUTO}, {"k": {0: Dim.AUTO}}),)
    imported = from_file(export(module_of(forward), args, dynamic_shapes=shapes, strict=strict), tmp_path)
    assert imported(gk.ones(7), {"k": gk.ones(9)}).tolist() == [2] * 7
    for a, b in [(5, 9), (7, 10), (7, 4)]:
        with pytest.raises(ValueError, match=rf"exported for (sizes with )?.*shape\[0\].* is {a}"):
            imported(gk.ones(a), {"k": gk.ones(b)})


def test_one_trace_serves_all_sizes_and_exports(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Flatten(0, 1)).eval()
    imported = gk.from_torch(export(model, (torch.ones(2, 5, 3),), dynamic_shapes=({1: Dim("n", max=40)},)))
    compiled = gk.compile(imported, freeze=True, dynamic=True)
    gk.aot.export(imported, (gk.ones(2, 5, 3),), tmp_path / "m.gk", dynamic_shapes={"input": {1: gk.aot.Dim("n")}})
    loaded = gk.aot.load(tmp_path / "m.gk")
    for length in (5, 1, 40):
        x = torch.randn(2, length, 3)
        with gk.no_grad():
            assert_close(compiled(ours(x)), model(x))
        assert_close(loaded(ours(x)), model(x))
    assert len(gk.debug.explain(compiled).traces) == 1


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(3), nn.Dropout()

    def forward(self, x):
        return self.norm(x), self.dropout(torch.ones(400)) + self.training


def test_a_module_keeps_both_modes_and_a_mixed_one(jit):
    model, x = Noisy(), torch.randn(5, 3)
    model.norm.eval()
    imported = gk.from_torch(model, (x,))
    assert [m.training for m in model.modules()] == [m.training for m in imported.modules()] == [True, False, True]
    assert not model._forward_hooks and model.norm.num_batches_tracked == 0
    call = jit(imported)
    for switch in (lambda m: m, lambda m: m.train(), lambda m: m.eval()):
        switch(model), switch(imported)
        normed, kept = call(ours(x))
        assert_close(normed, model(x)[0])
        assert set(kept.tolist()) == ({1, 3} if model.training else {1})
        assert gk.equal(kept, call(ours(x))[1]) != model.training
        model(x)
    assert_same_state(imported, model)
    imported.dropout.train()
    with pytest.raises(NotImplementedError, match="as a whole, but dropout is in the other mode"):
        call(ours(x))


def test_an_override_of_train_is_followed():
    class Frozen(Noisy):
        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()
            return self

    model, x = Frozen(), torch.randn(5, 3)
    imported = gk.from_torch(model, (x,)).train()
    assert_close(imported(ours(x))[0], model.train()(x)[0])
    assert imported.dropout.training and not imported.norm.training


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(3)])
def test_a_program_has_only_the_mode_of_its_export(layer, is_training):
    imported = gk.from_torch(export(layer().train(is_training), (torch.ones(2, 3),)))
    with pytest.raises(NotImplementedError, match="give from_torch the PyTorch module itself"):
        imported.train(not is_training)
    assert imported.training is is_training is imported.train(is_training).training


def test_the_module_of_a_program_has_that_mode_too():
    x = torch.ones(2)
    imported = gk.from_torch(export(nn.Dropout().eval(), (x,)).module(), (x,))
    assert imported.eval()(gk.ones(2)).tolist() == [1, 1]
    with pytest.raises(NotImplementedError, match="has no training mode"):
        imported.train()


def test_a_program_whose_ops_have_no_mode_takes_any():
    model = nn.Sequential(nn.Dropout(0.0), nn.InstanceNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    x = torch.randn(3, 2, 4)
    imported = gk.from_torch(export(model, (x,)))
    assert_close(imported.train()(ours(x)), model.train()(x))
    assert_close(imported.eval()(ours(x)), model.eval()(x))


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data *= 2.0 ** (self.training - mode)
        return super().train(mode)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (module_of(lambda self, x: -x if self.training and torch.rand(()) < 0.5 else x + 1), "torch.export cannot"),
        (module_of(lambda self, x: -x if self.training and random.random() < 0.5 else x + 1), "draws from Python's"),
        (Merging(2, 2), r"train\(\) changes its weights"),
    ],
)
def test_a_mode_that_cannot_be_exported_fails_only_when_it_is_used(model, reason, capsys):
    before = random.getstate()
    imported = gk.from_torch(model.eval(), (torch.ones(2),))
    assert random.getstate() == before and not capsys.readouterr().err
    assert_close(imported(gk.ones(2)), model(torch.ones(2)))
    with pytest.raises(NotImplementedError, match=f"has no training mode: .*{reason}"):
        imported.train()


def test_a_draw_that_export_fixes_is_warned_of():
    with pytest.warns(UserWarning, match="draws from Python's or NumPy's generator"):
        gk.from_torch(module_of(lambda self, x: x * np.random.rand()), (torch.ones(2),))


def test_a_layer_drop_of_zero_does_not_keep_a_model_from_training():
    model = module_of(lambda self, x: -x if self.training and torch.rand([]) < 0.0 else x + self.training)
    assert gk.from_torch(model.eval(), (torch.ones(1),)).train()(gk.ones(1)).item() == 2


def test_each_mode_has_its_own_constants():
    tables = torch.zeros(2), torch.ones(2)
    imported = gk.from_torch(module_of(lambda self, x: x + tables[self.training]), (torch.ones(2),))
    assert imported(gk.ones(2)).tolist() == [2, 2] and imported.eval()(gk.ones(2)).tolist() == [1, 1]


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


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def between_layers(function):
    return module_of(lambda self, x: self.last(function(self.first(x))), first=nn.Linear(2, 2), last=nn.Linear(2, 1))


@pytest.mark.parametrize("route", ["strict", "file"])
@pytest.mark.parametrize("function", [Rounding, Reversal])
def test_a_custom_backward_is_never_replaced_in_silence(function, route, tmp_path):
    model, x = between_layers(lambda x: function.apply(x)), torch.randn(3, 2)
    imported = ROUTES[route](model, (x,), tmp_path)
    assert_close(imported(ours(x)), model(x))
    for jit in (gk.compile, lambda f: f):
        with pytest.raises(NotImplementedError, match=r"torch\.export has dropped .*autograd\.Function"):
            jit(lambda x: imported(x).sum().backward())(ours(x))
    imported.first.requires_grad_(False)
    imported(ours(x)).sum().backward(), model(x).sum().backward()
    assert_close(imported.last.weight.grad, model.last.weight.grad)


def hooked(x):
    x.register_hook(lambda grad: 2 * grad)
    return x


@pytest.mark.parametrize("kind", ["module", "parameter", "activation"])
def test_nor_is_a_backward_hook(kind):
    model = between_layers(hooked if kind == "activation" else torch.relu)
    if kind == "module":
        model.last.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    elif kind == "parameter":
        hooked(model.first.weight)
    result = gk.from_torch(model, (torch.ones(2),))(gk.ones(2))
    with pytest.raises(NotImplementedError, match=r"torch\.export has dropped .*hook"):
        result.backward()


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


def test_one_error_lists_every_op_that_is_lacking():
    def forward(self, x):
        y = torch.linalg.eigvalsh(x) + torch.linalg.eigvalsh(x + 1)
        return torch.linalg.cholesky(x) + y

    with pytest.raises(NotImplementedError) as caught:
        gk.from_torch(module_of(forward), (torch.eye(2),))
    _, first, second, _ = str(caught.value).splitlines()
    line = forward.__code__.co_firstlineno
    assert "eigvalsh" in first and first.endswith(f"{__file__}:{line + 1} and 1 more")
    assert "cholesky" in second and second.endswith(f"{__file__}:{line + 2}")


def test_bad_files(tmp_path, caplog):
    path, model = tmp_path / "model.pt2", nn.Linear(8, 8)
    with pytest.raises(FileNotFoundError):
        gk.from_torch(path)
    torch.export.save(export(model, (torch.ones(8),)), path)
    whole, weights = path.read_bytes(), model.weight.detach().numpy().tobytes()
    for contents, message in [
        (b"text", "is not a .pt2 file"),
        (whole[:-100], "has been cut short"),
        (whole.replace(weights, weights[::-1]), "is damaged"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(RuntimeError, match=message):
            gk.from_torch(path)
    torch.save(model.state_dict(), path)
    with pytest.raises(RuntimeError, match=r"written by torch\.save"):
        gk.from_torch(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "text")
    with pytest.raises(RuntimeError, match=r"cannot read .* as an exported program"):
        gk.from_torch(str(path))
    assert not [record for record in caplog.records if record.exc_info]


def test_a_file_names_the_class_that_must_be_registered(tmp_path, monkeypatch):
    program = export(module_of(lambda self, x: Report(x + 1)), (torch.ones(1),))
    assert from_file(program, tmp_path)(gk.ones(1)).loss.item() == 2
    torch.utils._pytree.treespec_loads.cache_clear()
    monkeypatch.delitem(torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, "no_such_package.Report")
    with pytest.raises(RuntimeError, match=r"returns a no_such_package\.Report; first import the module"):
        gk.from_torch(tmp_path / "model.pt2")


def test_bad_arguments():
    model, x = nn.Linear(2, 2), torch.ones(2)
    for args, error, message in [
        ((gk.nn.Linear(2, 2), (x,)), TypeError, "expected a torch.nn.Module, an ExportedProgram or the path"),
        ((model,), TypeError, "needs examples of its arguments"),
        ((model, x), TypeError, "example_args must be a tuple"),
        (("model.pt2", (x,)), TypeError, "give from_torch nothing else"),
        ((model, (torch.ones(3),)), RuntimeError, r"torch\.export cannot export this Linear"),
        ((nn.Linear(2, 2, device="meta"), (x.to("meta"),)), (TypeError, RuntimeError), "meta"),
    ]:
        with pytest.raises(error, match=message):
            gk.from_torch(*args)
    with pytest.raises(RuntimeError, match="must be at least 2 in the example"):
        gk.from_torch(model, (gk.ones(1, 2),), dynamic_shapes=({0: Dim("rows")},))
