"""One table of layers, losses and their functions. `T` is gradkiln or torch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from comparing import plain, tensors_in


def floats(*shape, scale=1.0):
    return np.random.default_rng([7, *shape]).normal(0, scale, shape)


def chances(*shape):
    return np.random.default_rng([8, *shape]).uniform(0.05, 0.95, shape)


class Fixed(NamedTuple):
    """A float argument that takes no gradient."""

    array: np.ndarray


class Row(NamedTuple):
    """`build(T)` gives a module or a function. Arrays among the arguments become tensors."""

    name: str
    build: Callable
    args: tuple
    kwargs: dict
    # Random rows cannot be compared with PyTorch in training mode.
    random: bool = False
    # For each array in turn, a letter for each axis that may vary and a dot for any other. `AXES` has the default.
    axes: str = ""
    # Why one symbolic trace does not serve all sizes.
    retraces: str = ""

    def varying(self, axes="", retraces=""):
        return self._replace(axes=axes, retraces=retraces)


def converted(T, value, dtype, leaves=None):
    if isinstance(value, Fixed):
        return converted(T, value.array, dtype)
    if isinstance(value, tuple):
        return tuple(converted(T, item, dtype, leaves) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    tensor = T.tensor(value.astype(dtype) if value.dtype.kind == "f" else value)
    if leaves is not None and value.dtype.kind == "f":
        leaves.append(tensor.requires_grad_())
    return tensor


def layer(name, *settings, **options):
    """Return a function that takes the arguments of `forward`, and gives the row."""

    def build(T):
        return getattr(T.nn, name)(*settings, **{key: converted(T, v, "float32") for key, v in options.items()})

    random = name.startswith("Dropout") or options.get("dropout", 0) > 0
    return lambda *args, **kwargs: Row(name, build, args, kwargs, random)


def function(name, *args, **kwargs):
    return Row(name, lambda T: getattr(T.nn.functional, name), args, kwargs)


def in_place(name, *args):
    def build(T):
        def call(x):
            copy = x * 1
            assert getattr(T.nn.functional, name)(copy, *args) is copy
            return copy

        return call

    return Row(name, build, (KINKS,), {})


def hardsigmoid(T):
    """PyTorch's own gradient has a float32 sixth in it even for float64, so its definition is the oracle."""
    return (lambda x: T.nn.functional.relu6(x + 3) / 6) if T.__name__ == "torch" else T.nn.functional.hardsigmoid


def self_attention(T):
    module = T.nn.MultiheadAttention(4, 2, batch_first=True)
    module.register_forward_pre_hook(lambda _, args: args * 3)
    return module


def set_up(T, row, dtype):
    """Return what to call, and a function that calls it forward and backward and returns all that can be observed."""
    target = row.build(T)
    if isinstance(target, T.nn.Module):
        target.to(getattr(T, dtype))
    return target, functools.partial(forward_and_backward, T, target, *arguments(T, row, dtype))


def arguments(T, row, dtype):
    """Return the positional and keyword arguments, and those of them that take gradients."""
    leaves = []
    args = converted(T, row.args, dtype, leaves)
    kwargs = {key: converted(T, value, dtype, leaves) for key, value in row.kwargs.items()}
    return args, kwargs, leaves


def forward_and_backward(T, target, args, kwargs, leaves):
    if isinstance(target, T.nn.Module):
        leaves = [*leaves, *target.parameters()]
    outputs = [out for out in tensors_in(target(*args, **kwargs)) if out is not None]
    if not leaves:
        return outputs
    return outputs, T.autograd.grad(outputs, leaves, [pull(T, out) for out in outputs])


def pull(T, output):
    """Return a gradient that differs from element to element."""
    return (T.arange(output.numel()) % 5 * 0.25 - 0.375).reshape(output.shape).to(output.dtype)


def observe(T, target, step, modes):
    """Run the step in each mode, and return its results with the state that it leaves."""
    if not isinstance(target, T.nn.Module):
        return plain(step())
    return [plain([target.train(mode) is target, step(), dict(target.state_dict())]) for mode in modes]


KINKS = np.array([-200, -30, -6, -3, -2, -1, -0.5, -1e-3, 0, 1e-3, 0.5, 1, 2, 3, 6, 7, 30, 200])
X, Y, P = floats(4, 3), floats(4, 3)[::-1] * 0.5, chances(4, 3)
SEQUENCES, IMAGES = floats(2, 4, 5), floats(2, 4, 3, 2)
CLASSES, WEIGHTS = np.array([2, 0, 1, 2]), Fixed(chances(3))
STEPS, SOURCE, TARGET = floats(3, 2, 4), floats(5, 2, 4), floats(3, 2, 4)
CAUSAL = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.arange(5) >= np.array([[5], [3]])
SMALL = {"dim_feedforward": 6, "dropout": 0.0}

ACTIVATIONS = [
    *(layer(name)(KINKS) for name in ("ReLU", "ReLU6", "SELU", "SiLU", "GELU", "Mish", "Tanh", "Sigmoid", "Identity")),
    *(layer(name)(KINKS) for name in ("Hardswish", "LogSigmoid", "Softsign", "Softplus")),
    *(layer(name, 0.5)(KINKS) for name in ("ELU", "CELU", "LeakyReLU")),
    layer("Hardsigmoid")(Fixed(KINKS)),
    Row("hardsigmoid", hardsigmoid, (KINKS,), {}),
    layer("Softplus", 2, 1)(KINKS),
    layer("Hardtanh", -2, 3)(KINKS),
    layer("Threshold", 0.5, -4)(KINKS),
    layer("PReLU")(KINKS),
    layer("PReLU", 4)(SEQUENCES),
    layer("GLU", 1)(SEQUENCES),
    layer("Softmax", 0)(X),
    layer("LogSoftmax", -1)(X * 100),
    *(in_place(name) for name in ("relu_", "leaky_relu_", "elu_", "celu_", "selu_", "hardtanh_")),
    in_place("threshold_", 1, 9),
    function("relu6", np.arange(-2, 9)),
    function("threshold", np.arange(5), 2, 7),
]
NORMS = [
    layer("LayerNorm", (4, 5), bias=False)(SEQUENCES).varying("n.."),
    layer("RMSNorm", 5)(SEQUENCES).varying("nl."),
    layer("RMSNorm", (4, 5), 0.1, False)(SEQUENCES).varying("n.."),
    layer("GroupNorm", 2, 4)(IMAGES),
    layer("GroupNorm", 1, 3, affine=False)(X),
    layer("BatchNorm1d", 3, momentum=None)(X),
    layer("BatchNorm2d", 4, bias=False)(IMAGES),
    layer("BatchNorm3d", 4)(floats(2, 4, 2, 1, 2)),
    layer("InstanceNorm1d", 4)(SEQUENCES[0]),
    layer("InstanceNorm2d", 4, affine=True, track_running_stats=True)(IMAGES),
    function("rms_norm", Fixed(X * 1e-4), (3,)),
    function("normalize", X).varying("nl"),
    function("normalize", X * [1, 0, 1], 1, 0, 0.5),
    function("cosine_similarity", SEQUENCES, floats(4, 1), -2).varying("nhl h."),
    function("cosine_similarity", X * [[1], [0], [1], [1]], Y, eps=0.01),
]
LOSSES = [
    layer("MSELoss")(X, Y),
    layer("L1Loss", reduction="sum")(X, X * [1, 2, 0]),
    layer("SmoothL1Loss", reduction="none", beta=0.5)(X, Y),
    layer("SmoothL1Loss", beta=0)(X, Y),
    layer("HuberLoss", "none", 0.5)(X, Y),
    *(function(name, X, Y, weight=Fixed(P)) for name in ("mse_loss", "l1_loss", "huber_loss")),
    layer("BCELoss", weight=WEIGHTS)(P, P[::-1]),
    layer("BCEWithLogitsLoss", weight=Fixed(P), pos_weight=WEIGHTS)(X, P).varying(".. .."),
    layer("BCEWithLogitsLoss", reduction="none")(KINKS, np.arange(18.0) % 2),
    layer("KLDivLoss", reduction="batchmean")(X, Fixed(P * [1, 0, 1])),
    layer("KLDivLoss", reduction="sum")(X, P),
    layer("KLDivLoss", reduction="none", log_target=True)(X, Y),
    layer("NLLLoss")(X, CLASSES),
    layer("NLLLoss", weight=WEIGHTS, ignore_index=0)(X - [np.inf, 0, 0], CLASSES),
    layer("NLLLoss", reduction="none")(SEQUENCES, np.array([[0, 1, 2, 3, -100]] * 2)).varying("n.l nl"),
    layer("NLLLoss")(X[0], np.array(1)).varying("l "),
    layer("CrossEntropyLoss", weight=WEIGHTS, ignore_index=1, label_smoothing=0.25)(X, CLASSES),
    layer("CrossEntropyLoss", label_smoothing=0.25)(X, P).varying("nl nl"),
    layer("CrossEntropyLoss", label_smoothing=0.25)(X, CLASSES).varying("nl n"),
    function("one_hot", CLASSES.reshape(2, 2), 4),
]
RECURRENT = [
    layer("RNNCell", 3, 2, False, "relu")(X),
    layer("GRUCell", 3, 2)(X[0], floats(2)).varying(". ."),
    layer("LSTMCell", 3, 2)(X, (floats(4, 2), chances(4, 2))),
    layer("RNN", 4, 3, 2, dropout=0.5)(STEPS, floats(2, 2, 3)).varying("ln. .n."),
    layer("GRU", 4, 3, bias=False, batch_first=True, bidirectional=True)(STEPS).varying("nl."),
    layer("LSTM", 4, 3, 2, bidirectional=True, proj_size=2)(STEPS[:2], (floats(4, 2, 2), floats(4, 2, 3))).varying(
        ".n. .n. .n."
    ),
    layer("LSTM", 4, 3, batch_first=True)(STEPS[:, 0], (floats(1, 3), chances(1, 3))).varying("l. .. .."),
]
ATTENTION = [
    function("scaled_dot_product_attention", IMAGES, floats(2, 2, 5, 2), chances(2, 2, 5, 3), enable_gqa=True).varying(
        "n.l. n.h. n.h."
    ),
    function("scaled_dot_product_attention", IMAGES, -IMAGES, IMAGES**2, is_causal=True).varying("nwl. nwh. nwh."),
    function("scaled_dot_product_attention", IMAGES, -IMAGES, IMAGES**2, ~CAUSAL, scale=0.5).varying(
        "n.lw n.hw n.h. lh"
    ),
    Row("MultiheadAttention", self_attention, (STEPS,), {}),
    layer("MultiheadAttention", 4, 2, dropout=0.5)(TARGET, SOURCE, -SOURCE, PADDING, average_attn_weights=False),
    layer("MultiheadAttention", 4, 2, kdim=3, vdim=2, add_bias_kv=True, add_zero_attn=True)(
        TARGET, floats(5, 2, 3), floats(5, 2, 2), Fixed(floats(2, 5)), attn_mask=floats(4, 3, 5)
    ).varying("l.. h.. h.. .h .lh"),
    layer("MultiheadAttention", 4, 2, bias=False)(TARGET[:, 0], SOURCE[:, 0], SOURCE[:, 1], PADDING[1]).varying(
        "l. h. h. h"
    ),
    layer("TransformerEncoderLayer", 4, 2, 6, dropout=0.25, activation="gelu", norm_first=True)(
        TARGET, CAUSAL, is_causal=True
    ),
    layer("TransformerDecoderLayer", 4, 2, bias=False, batch_first=True, **SMALL)(
        floats(2, 3, 4), floats(2, 5, 4)
    ).varying("nl. nh."),
    layer("Transformer", 4, 2, 2, 1, **SMALL)(
        SOURCE, TARGET, tgt_mask=CAUSAL, src_key_padding_mask=PADDING, memory_key_padding_mask=PADDING
    ),
]
PLANES = floats(2, 4, 7, 6)
SPATIAL = [
    layer("Conv1d", 4, 6, 2, padding="same", dilation=2, groups=2)(SEQUENCES),
    layer("Conv1d", 4, 2, 3, 2, 1, padding_mode="circular")(SEQUENCES[0]),
    layer("Conv2d", 4, 3, (3, 2), (2, 1), (1, 2), bias=False)(PLANES),
    layer("Conv1d", 4, 2, 4, padding="same", padding_mode="replicate")(SEQUENCES),
    layer("Conv2d", 4, 8, 3, padding=1, groups=4, padding_mode="reflect")(PLANES),
    layer("ConvTranspose1d", 4, 2, 3, 3, 1, 2, dilation=2)(SEQUENCES),
    layer("ConvTranspose2d", 4, 6, 4, 2, 1, groups=2)(IMAGES, output_size=(7, 4)).varying("n..."),
    layer("ConvTranspose2d", 4, 2, 2, 2)(IMAGES),
    layer("MaxPool1d", 2, 1, dilation=2)(SEQUENCES),
    layer("MaxPool2d", 3, 2, 1, ceil_mode=True)(PLANES),
    layer("AvgPool1d", 3, 2, 1, count_include_pad=False)(SEQUENCES),
    layer("AvgPool2d", (2, 3), ceil_mode=True, divisor_override=5)(PLANES),
    layer("AvgPool2d", 3, 2, 1, ceil_mode=True)(PLANES),
    layer("AvgPool2d", 2)(PLANES),
    layer("AdaptiveAvgPool2d", 1)(PLANES),
    layer("AdaptiveAvgPool1d", 3)(SEQUENCES),
    layer("AdaptiveAvgPool2d", (None, 2))(PLANES),
    layer("AdaptiveMaxPool1d", 1)(SEQUENCES),
    layer("AdaptiveMaxPool2d", 3)(PLANES),
    layer("Upsample", scale_factor=2)(IMAGES),
    layer("Upsample", (4, 9), mode="bilinear", align_corners=True)(PLANES),
    layer("Upsample", scale_factor=1.25, mode="linear")(SEQUENCES),
    layer("Upsample", scale_factor=(0.75, 1.5), mode="nearest-exact", recompute_scale_factor=True)(PLANES),
    layer("PixelShuffle", 2)(PLANES),
    Row("weight_norm", lambda T: T.nn.utils.weight_norm(T.nn.Conv1d(4, 3, 2)), (SEQUENCES,), {}),
    Row("spectral_norm", lambda T: T.nn.utils.spectral_norm(T.nn.ConvTranspose2d(4, 3, 2)), (IMAGES,), {}),
    layer("ZeroPad2d", (1, 0, 2, -1))(IMAGES),
    layer("ReflectionPad2d", 2)(PLANES),
]
OTHERS = [
    Row("DataParallel", lambda T: T.nn.DataParallel(T.nn.Linear(3, 2)), (X,), {}),
    layer("Linear", 3, 2)(X),
    layer("Embedding", 3, 2, 0)(CLASSES),
    layer("Flatten")(IMAGES),
    layer("Unflatten", -3, (2, -1))(IMAGES),
    layer("Dropout")(X),
    layer("Dropout1d")(SEQUENCES),
    layer("Dropout2d")(IMAGES),
]
GROUPS = {
    "activations": ACTIVATIONS,
    "norms": NORMS,
    "losses": LOSSES,
    "recurrent": RECURRENT,
    "attention": ATTENTION,
    "spatial": SPATIAL,
    "others": OTHERS,
}
AXES = {
    **{array.shape: "n" for array in (KINKS, CLASSES, np.arange(11))},
    **{array.shape: "n." for array in (X, floats(4, 2), floats(2, 2))},
    **{array.shape: "n.hw" for array in (IMAGES, PLANES)},
    WEIGHTS.array.shape: ".",
    (5,): "n",
    (4, 5): ".l",
    (2, 4, 2, 1, 2): "n.lhw",
    SEQUENCES.shape: "n.l",
    TARGET.shape: "ln.",
    SOURCE.shape: "hn.",
    CAUSAL.shape: "ll",
    PADDING.shape: "nh",
}
ROWS = [row for rows in GROUPS.values() for row in rows]

# Calls that both libraries refuse, with one class of exception.
MISTAKES = [
    layer("ELU")(CLASSES),
    layer("CELU", 0)(X),
    layer("Hardtanh", 1, 0)(X),
    layer("GLU")(X),
    layer("PReLU", 2)(X),
    layer("GroupNorm", 3, 4)(IMAGES),
    layer("GroupNorm", 2, 2)(IMAGES),
    layer("InstanceNorm1d", 4)(floats(2, 4, 1)),
    layer("InstanceNorm2d", 3, affine=True)(IMAGES),
    layer("BatchNorm3d", 4)(IMAGES),
    layer("RMSNorm", 4)(X),
    layer("Dropout1d")(IMAGES),
    layer("Dropout2d", 1.5)(IMAGES),
    layer("Unflatten", 1, (2, 2))(X),
    layer("L1Loss", reduction="all")(X, Y),
    layer("HuberLoss", delta=0)(X, Y),
    layer("SmoothL1Loss", beta=-1)(X, Y),
    layer("BCELoss")(X, P),
    layer("BCELoss")(P, X),
    layer("BCELoss")(P, P[0]),
    layer("BCELoss")(P[:, 0], CLASSES % 2),
    layer("BCEWithLogitsLoss")(X, P[:, :1]),
    layer("NLLLoss")(X, CLASSES + 1),
    layer("NLLLoss")(X, CLASSES[:3]),
    layer("NLLLoss")(X, X[:, 0]),
    function("one_hot", CLASSES, 2),
    function("one_hot", X, 2),
    layer("RNN", 4, 3, nonlinearity="gelu")(STEPS),
    layer("GRU", 3, 3)(STEPS),
    layer("GRU", 4, 3)(IMAGES),
    layer("GRU", 4, 3)(STEPS, floats(1, 1, 3)),
    layer("GRU", 4, 3)(STEPS[:0]),
    layer("LSTM", 4, 3, proj_size=3)(STEPS),
    layer("LSTM", 4, 3)(STEPS, (floats(1, 2, 3), floats(2, 3))),
    layer("GRUCell", 3, 2)(X, floats(1, 2)),
    layer("MultiheadAttention", 4, 3)(TARGET, TARGET, TARGET),
    layer("MultiheadAttention", 4, 2)(TARGET, SOURCE, TARGET),
    layer("MultiheadAttention", 4, 2)(TARGET, SOURCE[:, :1], SOURCE[:, :1]),
    layer("MultiheadAttention", 4, 2)(TARGET, SOURCE, SOURCE, PADDING.T),
    layer("MultiheadAttention", 4, 2)(TARGET, SOURCE, SOURCE, attn_mask=CAUSAL),
    layer("MultiheadAttention", 4, 2)(TARGET, TARGET, TARGET, is_causal=True),
    layer("TransformerEncoderLayer", 4, 2, activation="tanh")(TARGET),
    function("scaled_dot_product_attention", IMAGES, IMAGES[:, :3], IMAGES[:, :3], enable_gqa=True),
]
