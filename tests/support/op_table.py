"""The one table of ops. Each case is a function of a PyTorch-style library `T` and of tensors.

An argument is written as its dimensions, and optionally a kind of content: "a b", "b:positive", "c:below a".
`samples.py` binds the letters to sizes, and lays the tensors out in memory in several ways.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from gradkiln._pytorch.operators import OPERATORS

FLOATS = ("float32", "float64")
INTEGERS = ("int64", "int32", "int8", "uint8")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")
ALL = (*NUMBERS, "bool")
SCATTERED = "a c", "a b:below c", "a b"


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    args: tuple
    dtypes: tuple = FLOATS
    # Whether compiled code must give eager's very bits.
    exact: bool = False
    # Whether it is also tried on every combination of NaN, infinities, zeros and extreme values.
    specials: bool = False
    # Whether the sign of a zero is defined; a reduction may pick either of two that tie.
    signs: bool = True
    differentiable: bool = True
    # Whether PyTorch gives the same result.
    like_torch: bool = True
    specials_like_torch: bool = True


def method(name, *args, **kwargs):
    return lambda T, x, *others: getattr(x, name)(*others, *args, **kwargs)


def layer(name, *args, **kwargs):
    return lambda T, *tensors: getattr(T.nn.functional, name)(*tensors, *args, **kwargs)


def aten(name, *args, **kwargs):
    """For an op that gradkiln has only as a translation of PyTorch's. Its second argument is a `dim`."""

    def function(T, x, *others):
        if T.__name__ == "torch":
            op = functools.reduce(getattr, name.split("."), T.ops.aten)
        else:
            op = OPERATORS[name].translate
        return op(x, *args[:1], *others, *args[1:], **kwargs)

    return function


def unary(name, dtypes=FLOATS, kind="", exact=False, function=None, **options):
    return Case(name, function or method(name), (f"a b:{kind}",), dtypes, exact, specials=True, **options)


def binary(name, dtypes=NUMBERS, kinds=("", ""), exact=True, function=None, **options):
    args = (f"a b:{kinds[0]}", f"b:{kinds[1]}")
    return Case(name, function or method(name), args, dtypes, exact, specials=True, **options)


def moving(name, function, *args, dtypes=("float32", "float64", "int16", "bool"), **options):
    return Case(name, function, args or ("a b c",), dtypes, exact=True, **options)


def assigned(T, x, value):
    y = x.clone()
    y[1:, ::2] = value[::2]
    y[..., -1:] *= 2
    return y


def assigned_by_index(T, x, rows, value):
    y = x.clone()
    y[rows] = value
    y[x > 0.5] = 3
    return y


def drawn(T, x):
    source = {"generator": T.Generator(x.device).manual_seed(5), "device": x.device}
    return (
        x + T.rand(x.shape, dtype=x.dtype, **source),
        T.randint(-3, 1000, x.shape, **source),
        T.randperm(x.shape[1], **source),
    )


def created(T, x):
    on = {"device": x.device}
    made = T.eye(3, **on), T.full((2,), 7, **on), T.tensor([1.5, 2], **on) * x.sum().sign()
    return x + T.arange(x.shape[0], **on), *made


def checkpointed(T, x):
    return T.utils.checkpoint.checkpoint(lambda y: y.exp().sin(), x, use_reentrant=False)


def attention(**options):
    return lambda T, *tensors: T.nn.functional.scaled_dot_product_attention(*tensors, **options)


def batch_norm(T, x, weight, bias):
    mean, variance = bias.detach().clone(), weight.detach().clone()
    return T.nn.functional.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


POINTWISE = [
    *(unary(name, NUMBERS, exact=True) for name in ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "relu")),
    *(unary(name, kind="positive", exact=True) for name in ("sqrt", "rsqrt", "reciprocal")),
    *(unary(name, (*FLOATS, "int32")) for name in ("exp", "expm1", "tanh", "erf", "sin", "cos", "sigmoid")),
    *(unary(name, kind="positive") for name in ("log", "log1p")),
    *(unary(name, ALL, exact=True) for name in ("isnan", "isinf", "isfinite", "logical_not")),
    *(unary(name, function=layer(name)) for name in ("silu", "leaky_relu")),
    Case("checkpoint", checkpointed, ("a b",)),
    Case("gelu", layer("gelu"), ("a b",)),
    Case("gelu_tanh", layer("gelu", approximate="tanh"), ("a b",)),
    *(unary(name) for name in ("tan", "atan", "sinh", "cosh", "exp2")),
    *(unary(name, kind="positive") for name in ("log2", "log10")),
    *(unary(name, function=lambda T, x, name=name: getattr(x * 0.4, name)()) for name in ("asin", "acos")),
    *(unary(name, exact=True) for name in ("frac", "nan_to_num")),
    binary("atan2", FLOATS, exact=False),
    unary("to_bfloat", FLOATS, exact=True, function=lambda T, x: x.bfloat16().float(), differentiable=False),
    Case("bfloat", lambda T, x: (x.bfloat16() * 3).flip(0).float(), ("a b",), exact=True, differentiable=False),
    Case("half_by_scalar", lambda T, x: ((x / 1000) * T.tensor(65536.0), (x * 150).std()), ("a b",), ("float16",)),
    unary("bitwise_not", BITS, exact=True),
    unary("square", NUMBERS, exact=True),
    unary("clamp", NUMBERS, exact=True, function=method("clamp", 0, 1)),
    unary("scalars", NUMBERS, exact=True, function=lambda T, x: (x + 1, 2 - x, x * 0.5, x / 4, x**3, x > 0.25)),
    unary("to_float", ALL, exact=True, function=lambda T, x: (x.float(), x.bool()), differentiable=False),
    unary("to_half", ALL, exact=True, function=lambda T, x: (x.half(), x.half().float()), differentiable=False),
    Case(
        "half_arithmetic",
        lambda T, x, y: (x * 0.1, x / y, x.addcmul(x, y), x > 0.1, x.exp()),
        ("a b", "b"),
        ("float16",),
    ),
    Case(
        "half_reductions", lambda T, x: ((x * 9000).mean(1), x.softmax(1), x.t() @ x, x.flip(0)), ("a b",), ("float16",)
    ),
    unary("to_double", ALL, exact=True, function=method("double")),
    # What a float outside an integer's range becomes is left open by PyTorch.
    unary("to_integer", ALL, exact=True, function=lambda T, x: (x.long(), x.int(), x.to(T.uint8)), like_torch=False),
    *(binary(name, ALL) for name in ("add", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge")),
    *(binary(f"logical_{name}", ALL) for name in ("and", "or", "xor")),
    *(binary(f"bitwise_{name}", BITS) for name in ("and", "or", "xor")),
    binary("sub"),
    binary("div", kinds=("", "nonzero")),
    # PyTorch's vector code gives NaN where the quotient overflows.
    *(binary(name, kinds=("", "nonzero"), specials_like_torch=False) for name in ("fmod", "remainder")),
    binary("floor_divide", kinds=("", "nonzero"), differentiable=False),
    binary("trunc_divide", kinds=("", "nonzero"), function=method("div", rounding_mode="trunc")),
    binary("pow", kinds=("positive", ""), exact=False),
    binary("isclose", FLOATS),
    Case("where", lambda T, m, x, y: T.where(m, x, y), ("a 1:mask", "a b", "b"), ALL, exact=True),
    Case("masked_fill", method("masked_fill", -math.inf), ("a b", "b:mask"), exact=True, differentiable=False),
    Case("clamp_by_tensors", method("clamp"), ("a b", "b", "a 1:positive"), exact=True),
    Case("lerp", method("lerp"), ("a b", "a b", "b"), exact=True),
    Case("addcmul", method("addcmul", value=0.5), ("a b", "a b", "b"), exact=True),
    Case("addcdiv", method("addcdiv", value=0.5), ("a b", "a b", "b:nonzero"), exact=True),
    Case("promotion", lambda T, x, i, s: (x * i, i + s, i * 2.5, x + s.double()), ("a b", "b:below a", ""), exact=True),
    Case("random", drawn, ("a b",), exact=True, like_torch=False),
    Case(
        "normal",
        lambda T, x: x + T.randn(x.shape, generator=T.Generator(x.device), device=x.device),
        ("a b",),
        like_torch=False,
    ),
]

REDUCTIONS = [
    *(
        Case(f"{name}{dims}", method(name, *dims), ("a b c",), dtypes, exact)
        for name, dtypes, exact in (("sum", ALL, False), ("mean", FLOATS, False), ("amax", ALL, True))
        for dims in ((), (0,), (1, True), (-1,), ((0, 2),))
    ),
    *(Case(name, method(name, 1), ("a b c",)) for name in ("var", "std", "logsumexp", "softmax", "log_softmax")),
    *(unary(name, ALL, exact=True, function=method(name, 1)) for name in ("max", "min", "any", "all")),
    unary("amin", ALL, exact=True, function=method("amin", 1), signs=False),
    *(unary(name, NUMBERS, exact=True, function=method(name, -1)) for name in ("argmax", "argmin")),
    *(Case(f"norm{p}", method("norm", p, 1), ("a b",)) for p in (1, 2, 3, math.inf)),
    Case("argmax_flat", method("argmax"), ("a b c",), exact=True),
    Case("prod", method("prod", 2), ("a b c",), ALL),
    Case("cumsum", lambda T, x: (x.cumsum(0), x.cumsum(1)), ("a b",), ALL),
    unary(
        "sort",
        ALL,
        exact=True,
        function=lambda T, x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)),
    ),
    Case("topk", lambda T, x: x.topk(min(2, x.shape[1])), ("a b",), exact=True),
    Case("prod_of_all", lambda T, x: (x.T * 0.1 + 1).prod(), ("a b",)),
    *(Case(name, aten(name, 1), ("a b",), ALL, exact=True) for name in ("cummax", "cummin")),
    Case("cumprod", lambda T, x: (x.cumprod(0), x.cumprod(1)), ("a b",), NUMBERS),
    Case("softmax_rows", method("softmax", -1), ("a b",)),
]

PRODUCTS = [
    Case("matmul", method("matmul"), ("a b", "b c"), (*FLOATS, "int64", "int8")),
    Case("matmul_wide", method("matmul"), ("b c", "c b")),
    Case("matmul_batched", method("matmul"), ("a 1 c b", "2 b c")),
    Case("matmul_vectors", lambda T, m, u, v: (m @ v, u @ m, v.dot(v)), ("a b", "a", "b")),
    Case("linear", lambda T, *tensors: T.nn.functional.linear(*tensors).tanh(), ("2 a c", "b c", "b")),
    Case("einsum", lambda T, *xs: T.einsum("...ij,jk,ii->k...", *xs), ("2 a b", "b c", "a a")),
    Case("addmm", method("addmm", beta=0.5, alpha=2), ("c", "a b", "b c")),
    Case("attention", attention(), ("2 a c", "2 b c", "2 b 3")),
    Case("attention_causal", attention(is_causal=True, scale=0.3), ("2 a 4", "2 a 4", "2 a c")),
    Case("attention_tiled", attention(is_causal=True), ("9 c", "b c", "b 3")),
    Case("attention_masked", attention(), ("a c", "b c", "b 3", "a b:mask")),
    Case("attention_biased", attention(), ("2 a c", "1 b c", "1 b 3", "a b")),
]

MOVEMENT = [
    moving("permute", lambda T, x: x.permute(2, 0, 1).contiguous()),
    moving("reshape", lambda T, x: x.transpose(0, 1).reshape(x.shape[2], x.shape[0] * x.shape[1])),
    moving("slice", lambda T, x: x[1:, ::3, None, :-1].clone()),
    moving("expand", lambda T, x: x[:, None].expand(-1, 3, -1, -1).clone()),
    moving("diagonal", lambda T, x: x.diagonal(1, 0, 2).clone()),
    moving("flip", method("flip", (0, 1))),
    moving("roll", method("roll", (2, -1), (1, 2))),
    moving("repeat", method("repeat", 2, 1, 2)),
    moving("triangles", lambda T, x: (x.tril(1), x.triu(-1))),
    moving("cat", lambda T, x, y: T.cat([x, y, x], 1), "a b", "a c"),
    moving("stack", lambda T, x, y: T.stack([x, y], 1), "a b", "a b"),
    moving("split", lambda T, x: [piece.clone() for piece in x.chunk(3, 1)[::2]]),
    moving("unbind", lambda T, x: x.unbind(1)[1].clone(), "a 2 b"),
    moving("pad", layer("pad", (2, 1, 0, 3), value=1)),
    moving("repeat_interleave", method("repeat_interleave", 2, 1)),
    moving("unfold", lambda T, x: x.unfold(1, min(3, x.shape[1]), 2).clone()),
    moving(
        "pad_modes",
        lambda T, x: [T.nn.functional.pad(x, (2, 1), m) for m in ("reflect", "replicate", "circular")],
        "a 2 5",
        dtypes=FLOATS,
    ),
    moving("assign", assigned, "a b", "b", dtypes=FLOATS),
    moving("created", created, "b"),
]

INDEXING = [
    moving("gather", lambda T, x, i: x.gather(1, i), "a b", "a c:below b"),
    moving("index_select", lambda T, x, i: x.index_select(1, i), "a b c", "c:below b"),
    moving("index", lambda T, x, i, j: x[i[:, None], :, j - 1], "a b c", "2:below a", "b:below c"),
    moving("embedding", layer("embedding"), "2 c:below a", "a b", dtypes=FLOATS),
    moving("scatter", lambda T, x, i, v: x.scatter(1, i, v), "a b", "a 1:below b", "a 1"),
    moving("index_copy", lambda T, x, i, v: x.index_copy(0, i, v), "a b", "1:below a", "1 b"),
    moving("assign_by_index", assigned_by_index, "a b", "1:below a", "b", dtypes=FLOATS),
    moving("index_fill", lambda T, x, i: x.index_fill(1, i, 1), "a b", "c:below b"),
    *(
        Case(f"scatter_{how}", aten("scatter_reduce.two", 1, how, include_self=own), SCATTERED, NUMBERS)
        for how, own in (("amax", False), ("amin", True), ("prod", True))
    ),
    Case("scatter_add", lambda T, x, i, v: x.scatter_add(1, i, v), SCATTERED, NUMBERS),
    Case("index_add", lambda T, x, i, v: x.index_add(0, i, v), ("a b", "c:below a", "c b")),
    Case("index_put", lambda T, x, i, v: x.index_put((i,), v, accumulate=True), ("a b", "c:below a", "b")),
]

NETWORKS = [
    Case("layer_norm", lambda T, x, w, b: T.nn.functional.layer_norm(x, w.shape, w, b), ("a c b", "b", "b")),
    Case("batch_norm", batch_norm, ("a c b", "c:positive", "c"), differentiable=False),
    Case("batch_norm_gradient", lambda T, *tensors: batch_norm(T, *tensors)[0], ("a c b", "c:positive", "c")),
    Case("cross_entropy", layer("cross_entropy", ignore_index=1), ("a b", "a:below b")),
    Case("cross_entropy_spatial", layer("cross_entropy", reduction="none"), ("a c b", "a b:below c")),
    Case(
        "cross_entropy_weighted",
        lambda T, x, y: T.nn.functional.cross_entropy(x, y, T.arange(x.shape[1]).to(x) + 1, label_smoothing=0.2),
        ("a b", "a:below b"),
    ),
    Case("cross_entropy_soft", layer("cross_entropy", reduction="sum"), ("a b", "a b:positive")),
    Case("mse_loss", layer("mse_loss"), ("a b", "a b")),
]

IMAGES = [
    Case("conv1d", layer("conv1d", stride=2, padding=3, dilation=2), ("2 c b", "3 c 3", "3")),
    Case("conv2d", layer("conv2d", padding=(1, 2), stride=(1, 2)), ("a 2 4 5", "c 2 3 2", "c")),
    Case("conv2d_grouped", layer("conv2d", padding="same", groups=2), ("a 4 3 3", "6 2 3 3")),
    Case("conv2d_depthwise", layer("conv2d", groups=3), ("a 3 4 4", "3 1 2 2")),
    Case("conv2d_pointwise", layer("conv2d", stride=2), ("a c 3 3", "4 c 1 1")),
    Case("conv_transpose1d", layer("conv_transpose1d", stride=1, dilation=3, output_padding=2), ("a 2 4", "2 c 2")),
    Case("conv_transpose2d", layer("conv_transpose2d", stride=2, padding=1, groups=2), ("a 2 3 2", "2 c 4 4")),
    moving("max_pool2d", layer("max_pool2d", 3, 2, 1, ceil_mode=True, return_indices=True), "a 2 6 5", dtypes=FLOATS),
    moving(
        "max_pool1d_ties", lambda T, x: T.nn.functional.max_pool1d(x.relu(), 3, 1, dilation=2), "a 2 9", dtypes=FLOATS
    ),
    Case("avg_pool2d", layer("avg_pool2d", 3, 2, 1, True, False), ("a 2 6 5",)),
    Case("adaptive_avg_pool2d", layer("adaptive_avg_pool2d", (2, 3)), ("a 2 4 7",)),
    moving("adaptive_max_pool2d", layer("adaptive_max_pool2d", (3, 1)), "a 2 5 4", dtypes=FLOATS),
    moving("nearest", layer("interpolate", scale_factor=1.7), "a 2 3 4", dtypes=FLOATS),
    Case("bilinear", layer("interpolate", (5, 3), mode="bilinear"), ("a 2 3 4",)),
]

CASES = IMAGES + POINTWISE + REDUCTIONS + PRODUCTS + MOVEMENT + INDEXING + NETWORKS

# With symbolic sizes, one trace of a case serves all sizes, 0 and 1 among them. These need more, and this is why.
RETRACED = {
    **dict.fromkeys(
        ("attention", "attention_tiled", "attention_masked", "attention_biased"), "the width of a head is fixed"
    ),
    "split": "below 5, the number of chunks changes with the size",
    "unfold": "the size of a window is fixed, and here it depends on that of the tensor",
}
