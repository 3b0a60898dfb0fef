"""`quantize`, against float modules that hold the decoded weights, and against rounding written in NumPy."""

import copy
import pickle

import numpy as np
import pytest
from comparing import assert_same
from exporting import exported

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln._capture.entry import capture_call

# The most that a scheme may add to normal weights, as a share of their norm.
ERRORS = {"bf16": 0.002, "f16": 0.0003, "int8": 0.006, "int4": 0.085}
BITS = {"bf16": 16, "f16": 16, "int8": 8.5, "int4": 4.5}


class Affine(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(gk.randn(inputs, outputs) / 8), nn.Parameter(gk.randn(outputs))

    def forward(self, x):
        return gk.addmm(self.bias, x, self.weight)


class Net(nn.Module):
    """Reads its weights in many ways, and has one under two names."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 64), nn.Linear(64, 40)
        self.head.weight = self.table.weight
        self.up, self.square = Affine(64, 50), Affine(50, 50)
        self.loose = nn.ParameterList([gk.randn(64, 50) / 8])
        self.filters = nn.Conv1d(16, 16, 3, padding=1)

    def forward(self, ids):
        x = self.square(self.up(self.table(ids)).tanh()) @ self.loose[0].T
        return self.head(self.filters(x.view(-1, 16, 4)).flatten(1))


def holder(weight):
    return nn.ParameterDict({"w": weight})


def decoded_twin(model, small):
    """Return a copy of `model` with the values that `small` decodes."""
    twin = copy.deepcopy(model)
    for name, parameter in twin.named_parameters():
        parameter.data = small.get_parameter(name).detach().clone()
    return twin


def error(ours, exact):
    ours, exact = (x.detach().double() for x in (ours, exact))
    return ((ours - exact).norm() / exact.norm()).item()


def nbytes(module):
    return sum(x.numel() * x.element_size() for x in (*module.parameters(), *module.buffers()))


def rounded(x, group):
    groups = x.numpy().reshape(-1, group)
    scales = np.abs(groups).max(1, keepdims=True) / np.float32(127)
    return gk.tensor(np.rint(groups / scales) * scales).view(x.shape)


@pytest.mark.parametrize("scheme", ERRORS)
def test_size_and_error(scheme):
    weight = gk.randn(64, 256)
    small = gk.quantize(holder(weight), scheme)
    assert nbytes(small) == weight.numel() * BITS[scheme] / 8
    assert ERRORS[scheme] / 2 < error(small["w"], weight) < ERRORS[scheme]


def test_four_bit_scales_leave_less_error_than_those_of_the_largest_magnitude():
    weight = gk.randn(256, 32)
    plain = weight.gather(1, weight.abs().argmax(1, keepdim=True)) / -8
    theirs = (weight / plain).round().clamp(-8, 7) * plain
    ours, importance = gk.quantize(holder(weight), "int4")["w"], weight.abs().sqrt()
    assert error(ours, weight) < error(theirs, weight)
    assert error(ours * importance, weight * importance) < 0.96 * error(theirs * importance, weight * importance)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_any_magnitude_and_any_length(scheme):
    magnitudes = gk.tensor([1e-34, 1e-9, 1, 1e9, 1e37])[:, None]
    for length in (2, 3, 33, 48, 577):
        weight = gk.cat([gk.randn(5, length) * magnitudes, gk.zeros(1, length)])
        for group_size in (2, 32, None):
            ours = gk.quantize(holder(weight), scheme, group_size=group_size)["w"]
            assert max(map(error, ours[:5], weight[:5])) < 2 * ERRORS[scheme] and not ours[5].any()
    ends = gk.tensor([[3.4e38, -3.4e38], [1e-44, 0]])
    assert error(gk.quantize(holder(ends), scheme)["w"], ends) < 2 * ERRORS[scheme]


@pytest.mark.parametrize("scheme", ["bf16", "int8", "int4"])
def test_the_copy_computes_with_its_decoded_weights(scheme, tmp_path):
    model, ids = Net(), gk.randint(40, (5,))
    before = copy.deepcopy(model.state_dict())
    small = gk.quantize(model, scheme)
    expected = decoded_twin(model, small)(ids)
    assert error(expected, model(ids)) < 4 * ERRORS[scheme]
    program = exported(tmp_path, small, (ids,), freeze=True)
    for run in (small, gk.compile(small), program, copy.deepcopy(small), pickle.loads(pickle.dumps(small))):
        assert_same(run(ids), expected)
    small.up.bias.data.zero_()
    assert_same(dict(model.state_dict()), dict(before), exact=True)


def test_groups_run_along_the_sums_and_tied_weights_stay_one():
    model = Net()
    model.alias = nn.Parameter(model.table.weight.detach())
    small = gk.quantize(model, "int4")
    shapes = {name: tuple(x.shape) for name, x in small.named_buffers() if name.endswith("codes")}
    assert shapes == {
        "alias_codes": (40, 64),
        "up.weight_transposed_codes": (50, 32),
        "square.weight_transposed_codes": (50, 32),
        "loose.0_codes": (64, 32),
        "filters.weight_transposed_codes": (16, 24),
    }
    assert small.head.weight_codes is small.table.weight_codes is small.alias_codes
    assert "(weight): int4[64, 50]" in repr(small.up)
    for options, shape in (({}, (64, 2)), ({"transposed": "w"}, (48, 2)), ({"group_size": None}, (64, 1))):
        _, scales = gk.quantize(holder(gk.randn(64, 48)), "int8", **options).buffers()
        assert scales.shape == shape


def test_the_codes_of_a_square_weight_do_not_load_as_those_of_its_transpose():
    model = holder(gk.randn(32, 32))
    with pytest.raises(RuntimeError, match="unexpected_keys: w_transposed_codes"):
        gk.quantize(model, "int8").load_state_dict(gk.quantize(model, "int8", transposed="w").state_dict())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("saved", "loading"), [("int8", "bf16"), ("bf16", "int8"), ("bf16", "f16")])
def test_codes_do_not_load_under_another_scheme(saved, loading, assign):
    model = holder(gk.randn(32, 32))
    small = gk.quantize(model, loading)
    with pytest.raises(RuntimeError, match=r"w_codes is \w+, not \w+; quantise both modules with the same scheme"):
        small.load_state_dict(gk.quantize(model, saved).state_dict(), strict=False, assign=assign)
    assert gk.equal(small.w, gk.quantize(model, loading).w)


@pytest.mark.parametrize("scheme", ["f16", "int4"])
def test_masks_stay_as_they_are(scheme):
    triangle = gk.ones(8, 8).tril()
    masks = {"tril": triangle, "hidden": triangle.log(), "far": (1 - triangle) * -1e9, "prune_mask": gk.ones(8, 8)}
    model = nn.ParameterDict({**masks, "weight": gk.eye(8), "lora_b": gk.zeros(8, 8), "mask_head": gk.randn(8, 8)})
    assert_same(dict(gk.quantize(model, scheme).named_parameters()), masks)


def test_weights_that_no_product_reads_keep_more_bits():
    model = nn.ModuleList([nn.LayerNorm((4, 32)), nn.ParameterDict({"bias": gk.ones(2, 8), "at": gk.ones(1, 4, 32)})])
    small = gk.quantize(model, "int4")
    assert [name for name, _ in small.named_parameters()] == ["0.weight", "0.bias", "1.bias"]
    assert small[1].at_codes.shape == (4, 32)


def test_skipping_and_mixing_schemes():
    small = gk.quantize(Net(), "int4", skip=["head", "*.0"])
    assert {name for name, x in small.named_parameters() if x.ndim > 1} == {"table.weight", "loose.0"}
    with pytest.raises(ValueError, match=r"'up.weight' is already quantised"):
        gk.quantize(small, "int8")
    mixed = gk.quantize(small, "f16", skip=["up", "square", "filters"])
    assert (mixed.head.weight_codes.dtype, mixed.up.weight_transposed_codes.dtype) == (gk.float16, gk.int8)


def test_activations_are_rounded_in_every_kind_of_product(jit):
    weights = nn.ParameterDict({"w": gk.randn(8, 64), "odd": gk.randn(8, 35), "filters": gk.randn(6, 4, 3, 3)})
    small, x = gk.quantize(weights, "int8", "int8"), gk.randn(3, 64)

    def products(p, x, odd, images):
        w = p["w"]
        others = gk.einsum("ok,bk->bo", w, x), x @ p["w"][2:5].detach().T, w @ x[0]
        return F.linear(x, w), *others, F.linear(odd, p["odd"]), F.conv2d(images, p["filters"])

    odd, images = x[:, :35].clone(), x.view(3, 4, 4, 4)
    expected = products(decoded_twin(weights, small), rounded(x, 32), rounded(odd, 35), rounded(images, 64))
    assert_same(jit(products)(small, x, odd, images), expected)
    assert error(expected[0], F.linear(x, small["w"].clone())) > 1e-3


def test_sizes_may_vary():
    small = gk.quantize(nn.Linear(64, 24), "int4", "int8")
    compiled, before = gk.compile(small, freeze=True, dynamic=True), gk.debug.counters()["traces"]
    for rows in (5, 1, 40):
        x = gk.randn(rows, 64)
        assert_same(compiled(x), small(x))
    assert gk.debug.counters()["traces"] == before + 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_compiled_copy_follows_what_is_loaded_or_assigned(freeze, tmp_path):
    saved, fresh, x = nn.Linear(32, 4, bias=False), nn.Linear(32, 4, bias=False), gk.randn(2, 32)
    saved.weight.data *= 1e-12
    saved, fresh = gk.quantize(saved, "int4"), gk.quantize(gk.compile(fresh, freeze=freeze), "int4")
    gk.save(saved.state_dict(), tmp_path / "small")
    fresh(x)
    fresh.load_state_dict(gk.load(tmp_path / "small"))
    assert_same(fresh(x) * 1e12, saved(x) * 1e12)
    fresh.weight = nn.Parameter(gk.ones(4, 32))
    assert_same(fresh(x), x.sum(1, keepdim=True).expand(2, 4))
    assert list(fresh.state_dict()) == ["weight"]


def test_adapters_get_the_gradients_of_a_float_model(jit):
    base, x = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8)), gk.randn(6, 32)
    small, low, high = gk.quantize(base, "int4"), nn.Parameter(gk.randn(32, 2)), nn.Parameter(gk.randn(2, 64) / 8)

    def gradients(model):
        loss = model[1:](model[0](x) + x @ low @ high).square().mean()
        return gk.autograd.grad(loss, [low, high, model[0].bias])

    assert_same(jit(gradients)(small), gradients(decoded_twin(base, small)))
    assert [name for name, _ in small.named_parameters()] == ["0.bias", "2.bias"]


@pytest.mark.parametrize(("scheme", "freeze"), [("int4", True), ("bf16", False)])
def test_a_compiled_call_keeps_no_wide_weight_for_a_later_backward(scheme, freeze):
    small, x = gk.quantize(nn.Linear(64, 48), scheme), gk.randn(2, 64, requires_grad=True)
    assert [value.type.shape for value in capture_call(small, (x,)).graph.outputs] == [(2, 48)]
    assert_same(*(gk.autograd.grad(run(x).square().sum(), x) for run in (gk.compile(small, freeze=freeze), small)))


def test_a_weight_that_is_passed_to_a_compiled_function_still_rounds():
    weight, x, linear = gk.quantize(nn.Linear(32, 4), "int8", "int8").weight, gk.randn(2, 32), gk.compile(F.linear)
    plain = weight.numpy()
    for each in (weight, gk.from_numpy(plain)):
        assert_same(linear(x, each), F.linear(x, each))


def test_gradients_pass_through_rounding_and_reach_scales_that_ask(jit):
    small = gk.quantize(nn.Linear(64, 3, bias=False), "int4", "int8")
    x, scales = gk.randn(1, 64, requires_grad=True), small.weight_scales.requires_grad_()
    for_x, for_scales = jit(lambda: gk.autograd.grad(small(x).sum(), [x, scales]))()
    with gk.no_grad():
        assert_same(for_x, small.weight.sum(0, keepdim=True))
        expected = (small.weight * rounded(x.detach(), 32)).view(3, 2, 32).sum(2) / scales
    assert error(for_scales, expected) < 2**-8


def test_converting_changes_what_the_codes_decode_to(jit):
    small, x = gk.quantize(nn.Linear(32, 4, bias=False), "int8", "int8"), gk.randn(2, 32).bfloat16()
    size, expected = nbytes(small), small(x.float())
    for dtype in (gk.bfloat16, gk.float64):
        assert jit(small.to(dtype))(x.to(dtype)).dtype is small.weight.dtype is dtype and nbytes(small) == size
        assert error(jit(small)(x.to(dtype)), expected) < 2**-8
    assert not list(gk.quantize(nn.Linear(4, 4).half(), "bf16").buffers())


def test_layers_that_read_their_weights_in_their_own_ways():
    x = gk.randn(3, 2, 32)
    layers = nn.TransformerEncoderLayer(32, 2, 64).eval(), nn.LSTM(32, 16), nn.ConvTranspose1d(2, 4, 3)
    for layer in (*layers, nn.utils.weight_norm(nn.Linear(32, 8))):
        small = gk.quantize(layer, "int8", "int8")
        assert nbytes(small) < nbytes(layer) * 0.6 and 0 < error(small(x)[0], layer(x)[0]) < 0.03


def test_a_container_of_weights():
    small = gk.quantize(nn.ParameterDict([("b", gk.randn(4, 4)), ("a", gk.randn(4)), ("c", gk.randn(2, 4))]), "f16")
    assert [(name, tuple(x.shape)) for name, x in small.items()] == [("b", (4, 4)), ("a", (4,)), ("c", (2, 4))]
    assert small.popitem()[1].shape == (2, 4) and list(small.state_dict()) == ["a", "b_codes"]
    assert gk.quantize(nn.ParameterList([gk.eye(2), -gk.eye(2)]), "f16")[1:][0].tolist() == [[-1, 0], [0, -1]]


def test_a_weight_that_is_also_held_elsewhere_stays_as_it_is():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model.decayed = [model[0].weight]
    with pytest.warns(UserWarning, match=r"also held other than as a parameter: '0.weight'$"):
        small = gk.quantize(model, "int8")
    assert small.decayed[0] is small[0].weight is not model[0].weight and len(list(small.buffers())) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data.T[0].zero_(),
        lambda layer: layer.reset_parameters(),
        lambda layer: setattr(layer.weight, "data", gk.ones(4, 4)),
        lambda layer: layer.weight.requires_grad_(),
    ],
)
def test_a_change_that_would_be_lost_is_refused(change, jit):
    with pytest.raises(RuntimeError, match="the quantised weight 'weight'"):
        jit(change)(gk.quantize(nn.Linear(4, 4), "int8"))


@pytest.mark.parametrize(
    ("value", "scheme", "options", "problem"),
    [
        (np.nan, "int4", {}, "'w', which has a NaN or an infinity"),
        (-np.inf, "bf16", {}, "'w', which has a NaN or an infinity"),
        (7e4, "f16", {}, "too large for float16"),
        (1e300, "int8", {}, "too large for float32"),
        (1, "int2", {}, "the scheme must be one of"),
        (1, "int8", {"activations": "int4"}, "activations must be"),
        (1, "bf16", {"activations": "int8"}, "needs weights of"),
        (1, "int4", {"group_size": 0}, "group_size must be"),
        (1, "int4", {"skip": "v"}, "'v' names no parameter"),
    ],
)
def test_bad_weights_and_options(value, scheme, options, problem):
    with pytest.raises(ValueError, match=problem):
        gk.quantize(holder(gk.full((2, 2), value, dtype=gk.float64)), scheme, **options)


def test_an_onnx_graph_tells_how_weights_are_read(tmp_path, monkeypatch):
    pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    from onnx_models import loaded, normal, parsed

    monkeypatch.chdir(tmp_path)
    text = """net (int64[n] ids) => (float[n, 32] y) {
        x = Gather(table, ids)
        a = MatMul(x, in_out)
        t = Transpose(out_in)
        b = MatMul(a, t)
        c = Gemm<transB = 1>(b, last)
        y = Add(c, added)
    }"""
    shapes = {"table": (10, 64), "in_out": (64, 96), "out_in": (128, 96), "last": (32, 128), "added": (2, 32)}
    model = loaded(parsed(text, weights={name: normal(*shape) for name, shape in shapes.items()}))
    small, ids = gk.quantize(model, "int4"), gk.tensor([3, 9])
    assert {name: tuple(x.shape) for name, x in small.named_buffers() if name.endswith("codes")} == {
        "table_codes": (10, 64),
        "in_out_transposed_codes": (96, 32),
        "out_in_codes": (128, 48),
        "last_codes": (32, 64),
    }
    assert_same(gk.compile(small, freeze=True)(ids), decoded_twin(model, small)(ids))


def test_a_layer_that_widens_its_weights_still_rounds_activations(jit):
    cell, x = nn.RNNCell(32, 8, bias=False).half(), gk.randn(2, 32).half()
    small = gk.quantize(cell, "int8", "int8")
    expected = F.linear(rounded(x.float(), 32), small.weight_ih.float().clone()).tanh().half()
    assert error(jit(small)(x), expected) < 2**-11 < error(gk.quantize(cell, "int8")(x), expected)


def test_a_pytorch_graph_tells_how_weights_are_read():
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(10, 64), torch.nn.Linear(64, 10)
            self.head.weight = self.table.weight
            self.in_out, self.out_in = torch.nn.Parameter(torch.randn(64, 96)), torch.nn.Parameter(torch.randn(64, 96))
            self.decay, self.norm = torch.nn.Parameter(torch.randn(2, 10)), torch.nn.LayerNorm((2, 10))

        def forward(self, ids):
            return self.norm(self.head(self.table(ids) @ self.in_out @ self.out_in.T)) * self.decay.exp()

    with pytest.raises(TypeError, match="from_torch"):
        gk.quantize(Model(), "int4")
    model, ids = gk.from_torch(Model(), (torch.tensor([3, 9]),)), gk.tensor([3, 9])
    small = gk.quantize(model, "int4").float()
    shapes = {name: tuple(x.shape) for name, x in small.named_buffers() if name.endswith("codes")}
    assert shapes == {
        "in_out_transposed_codes": (96, 32),
        "out_in_codes": (64, 48),
        "table.weight_codes": (10, 64),
    }
    assert_same(gk.compile(small, freeze=True)(ids), decoded_twin(model, small)(ids))
    assert 1e-3 < error(gk.quantize(model, "int4", "int8")(ids), small(ids)) < 0.03
