"""Each CUDA schedule at sizes that cross its blocks and tiles, and whole training steps."""

import copy

import numpy as np
import pytest
from comparing import assert_same
from on_device import fetched, from_device, with_gradients

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.codegen.cuda import backend
from gradkiln.codegen.cuda.schedules import gemm, threads
from gradkiln.ir.ops import winograd


def integers(*shape, dtype="float32"):
    return gk.tensor(np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype))


def check(function, *tensors, **options):
    moved = [tensor.detach().cuda().requires_grad_(tensor.requires_grad) for tensor in tensors]
    assert_same(from_device(gk.compile(function)(*moved)), fetched(function(*tensors)), **options)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 2, 4), (13, 17, 35), (3, 40, 5)])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_products_in_every_layout_with_an_epilogue(device, rows, depth, columns, dtype):
    shapes = (rows, depth), (depth, columns), (2, depth, rows), (2, columns, depth)
    check(
        lambda a, b, c, d: ((a @ b + b[0]).relu(), c.mT @ d.mT),
        *(integers(*s, dtype=dtype) for s in shapes),
        exact=True,
    )


def test_the_largest_tile(device, monkeypatch):
    monkeypatch.setattr(gemm, "_ENOUGH_BLOCKS", 1)
    check(lambda a, b: a @ b * 2, integers(70, 9), integers(9, 131), exact=True)


def test_a_long_k_takes_second_accumulators(device, monkeypatch):
    monkeypatch.setattr(gemm, "_LONG_K", 64)
    check(lambda a, b: a @ b, integers(3, 150), integers(150, 4), exact=True)


def test_wide_indices_and_several_points_a_thread(device, monkeypatch):
    monkeypatch.setattr(backend, "_INT32_ELEMENTS", 0)
    monkeypatch.setattr(threads, "_DEVICE_THREADS", 8)
    check(lambda a: (a.t() + 1, a.sum(1), a[:3, :4] @ a[:4, :5], a[0].sort().values), integers(37, 31), exact=True)


@pytest.mark.parametrize("shape", [(3, 301), (150, 3), (9, 20)])
def test_rows_columns_and_scans(device, shape):
    check(
        lambda x: (x.sum(), x.amax(0), (x * 0.1).softmax(1), x - x.mean(0), x.cumsum(0), x.cumsum(1)), integers(*shape)
    )


def test_products_take_their_factors_in_order(device):
    x = gk.full((2, 40), 1e30)
    x[0, 3], x[1, 0] = 0, 1e-30
    check(lambda x: (x.cumprod(1), x.prod(1), x.double().cumprod(1)[:, -1]), x, exact=True)


@pytest.mark.parametrize(("dtype", "reach"), [("float32", 127), ("float64", 1023)])
def test_prod_keeps_the_exponent_apart(device, dtype, reach):
    def both(x):
        x = x.detach().requires_grad_()
        y = x.prod(1)
        return y.detach(), gk.autograd.grad(y.sum(), x)[0]

    x = np.tile(np.ldexp(1.0, np.repeat([reach, -reach], 260)), (2, 1)).astype(dtype)
    x[0, -1] *= -3
    x[1, -1] = 0
    assert both(gk.tensor(x))[0].tolist() == [-3, 0]
    check(both, gk.tensor(x), exact=True)


def test_recognised_attention_keeps_its_guard_against_nan(device):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return gk.where(weights.isnan(), 0, weights) @ v

    q = gk.randn(8, 4)
    q[0], q[1], q[2] = np.nan, np.inf, -np.inf
    check(attend, q, gk.rand(8, 4) + 1, gk.randn(8, 2))


def test_sorting_is_stable_at_any_length(device):
    x = integers(2, 77)
    x[0, 5] = x[0, 50] = np.nan
    check(lambda x: (x.argsort(dim=1, stable=True), x.argsort(dim=1, descending=True, stable=True)), x, exact=True)


def test_scatters_keep_their_order(device):
    def run(values, index):
        zeros = values.new_zeros(7, 3)
        return zeros.index_add(0, index, values), zeros.index_put((index,), values)

    check(run, gk.randn(50, 3), gk.randint(7, (50,)), exact=True)


@pytest.mark.parametrize(("stride", "padding", "groups"), [(1, 1, 1), (2, 0, 2), (1, 1, 4)])
def test_convolutions_and_pooling(device, stride, padding, groups):
    def run(x, w):
        return F.max_pool2d(F.conv2d(x, w, None, stride, padding, groups=groups), 2)

    x, w = gk.randn(1, 4, 5, 6).requires_grad_(), gk.randn(8, 4 // groups, 3, 2).requires_grad_()
    check(lambda x, w: with_gradients(run, x, w), x, w)


def test_winograds_transforms_are_plain_products(device, monkeypatch):
    monkeypatch.setattr(winograd, "best_side", lambda *_: 2)
    check(lambda x, w: F.conv2d(x, w).relu(), integers(1, 3, 4, 5), integers(5, 3, 3, 3))


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width", "value_width", "causal", "bias", "dtype"),
    [
        ((2,), 9, 9, 4, 4, True, None, gk.float32),
        ((), 35, 33, 3, 5, True, (35, 33), gk.float32),
        ((), 8, 20, 100, 1, False, (1, 20), gk.float64),
    ],
)
def test_attention_and_its_gradients(device, heads, queries, keys, width, value_width, causal, bias, dtype):
    shapes = (queries, width), (keys, width), (keys, value_width)
    operands = [gk.randn(*heads, *shape, dtype=dtype, requires_grad=True) for shape in shapes]

    def run(q, k, v, *mask):
        return with_gradients(lambda *qkv: F.scaled_dot_product_attention(*qkv, *mask, is_causal=causal), q, k, v)

    check(run, *operands, *([gk.rand(bias) < 0.6] if bias else []))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(5, 4)
        self.block = nn.TransformerEncoderLayer(4, 1, 8, 0.0, "gelu", batch_first=True, norm_first=True, bias=False)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(8, ids.device)
        return F.linear(self.block(self.tokens(ids), mask, is_causal=True), self.tokens.weight)[0]


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)
        self.register_buffer("history", gk.zeros(3, 4))

    def forward(self, x):
        y = self.layer(x).tanh()
        y[:, :2].mul_(y[:, 2:].clone())
        self.history[1:] = self.history[:-1].clone()
        self.history[0] = y.detach().mean(0)
        return y.add_(self.history.sum(0))


def cnn():
    return nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Dropout(0.3), nn.Linear(6, 4)), gk.randn(8, 3)),
    "gpt": lambda: (GPT(), gk.randint(5, (1, 8))),
    "cnn": lambda: (cnn(), gk.randn(8, 1, 4, 4)),
    "aliased": lambda: (Aliased(), gk.randn(8, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_steps_match_eager_mode(device, name):
    (model, x), y = MODELS[name](), gk.randint(4, (8,))

    def train(model, x, y, jit):
        optimizer = gk.optim.AdamW(model.parameters(), 0.01, eps=1e-3)

        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            return loss

        gk.manual_seed(3)
        step = jit(step)
        first = step(x, y)
        optimizer.param_groups[0]["lr"] = 0.05
        return first, step(x.clone(), y), *model.state_dict().values(), *(p.grad for p in model.parameters())

    traces = gk.debug.counters()["traces"]
    found = from_device(train(copy.deepcopy(model).cuda(), x.cuda(), y.cuda(), gk.compile))
    assert gk.debug.counters()["traces"] == traces + 1
    assert_same(found, fetched(train(model, x, y, lambda step: step)))


def test_products_of_bytes_and_of_bfloat16(device):
    def products(a, b):
        halves = a.to(gk.int8).div(9).round().bfloat16(), b.bfloat16()
        return (a.int() - 3) @ (b * 42).int(), halves[0] @ halves[1]

    check(products, integers(6, 7).mul(40).to(gk.uint8), integers(7, 5, dtype="int8"), exact=True)


def test_autocast_for_the_cpu_leaves_the_device_alone(device):
    @gk.autocast("cpu")
    def products(x):
        return x @ x, gk.einsum("ij,jk", x, x)

    x = gk.randn(3, 3)
    for function in products, gk.compile(products):
        assert_same(from_device(function(x.cuda())), [x @ x] * 2)


@pytest.mark.parametrize(("scheme", "activations"), [("f16", None), ("int4", "int8")])
def test_products_that_decode(device, scheme, activations):
    layer, x = gk.quantize(nn.Linear(64, 17), scheme, activations), gk.randn(3, 64)
    with gk.no_grad():
        assert_same(from_device(gk.compile(copy.deepcopy(layer).cuda())(x.cuda())), fetched(layer(x)))
