"""PyTorch's layers, in families that are each compiled as one graph.

A row takes an image `[batch, 4, height, width]` of its own, and returns one tensor or several.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class Row(nn.Module):
    """A function of an image, and of any modules and parameters that it is given after that."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.names = [f"part{number}" for number in range(len(parts))]
        for name, part in zip(self.names, parts, strict=True):
            setattr(self, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(x, *(getattr(self, name) for name in self.names))


class Family(nn.ModuleDict):
    """Rows side by side."""

    def __init__(self, rows):
        super().__init__({name: row if isinstance(row, nn.Module) else Row(row) for name, row in rows.items()})

    def forward(self, images):
        return [row(x) for row, x in zip(self.values(), images, strict=True)]


def on_lines(layer):
    return Row(lambda x, layer: layer(x.flatten(2)), layer)


def on_volumes(layer):
    return Row(lambda x, layer: layer(x.unflatten(1, (1, 4))), layer)


def on_tokens(layer, function=lambda x, layer: layer(x)):
    """Give a layer `[batch, height, 4]`."""
    return Row(lambda x, layer: function(x[..., 0].mT, layer), layer)


def labels(x):
    """Return a class from 0 to 3 for each pixel."""
    return x.detach().flip(0).argmax(1)


def trained(layer):
    """Move the parameters and statistics of a normalisation off their first values, which would hide faults."""
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer


def activations():
    kinks = {
        "relu6": F.relu6,
        "hardtanh": F.hardtanh,
        "hardsigmoid": F.hardsigmoid,
        "hardswish": F.hardswish,
        "leaky_relu": F.leaky_relu,
        "elu": lambda x: F.elu(x, 0.5),
        "threshold": lambda x: F.threshold(x, 1, 7),
        "hardshrink": lambda x: F.hardshrink(x, 1),
        "softshrink": lambda x: F.softshrink(x, 1),
    }
    # Whole numbers fall on the kinks.
    rows = {name: Row(lambda x, f=f: f((x * 3).detach().round() + (x - x.detach()))) for name, f in kinks.items()}
    return rows | {
        "relu": F.relu,
        "gelu": F.gelu,
        "tanh_gelu": nn.GELU("tanh"),
        "silu": F.silu,
        "silu_in_place": lambda x: F.silu(x * 2, inplace=True),
        "mish": F.mish,
        "selu": F.selu,
        "celu": nn.CELU(2),
        "softplus": nn.Softplus(2, 1),
        "logsigmoid": F.logsigmoid,
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "glu": nn.GLU(1),
        "rrelu": nn.RReLU().eval(),
        "prelu": nn.PReLU(4),
        "softmax": nn.Softmax(1),
        "log_softmax": nn.LogSoftmax(-1),
        "wide_softmax": lambda x: x.softmax(-1, dtype=torch.float64),
    }


def convolutions():
    return {
        "linear": on_tokens(nn.Linear(4, 5)),
        "strided": nn.Conv2d(4, 6, 3, 2, 1, bias=False),
        "depthwise": nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4),
        "same": nn.Conv2d(4, 2, (2, 3), padding="same"),
        "circular": nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        "transposed": nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        "line": on_lines(nn.Conv1d(4, 3, 5, 2)),
        "volume": on_volumes(nn.Conv3d(1, 3, (2, 3, 3), (2, 1, 1), (0, 1, 1))),
        "transposed_volume": on_volumes(nn.ConvTranspose3d(1, 2, 2, 2)),
        "weight_norm": on_lines(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3), dim=2)),
    }


def normalizations():
    return {
        "batch": trained(nn.BatchNorm2d(4)),
        "batch_fixed": trained(nn.BatchNorm2d(4)).eval(),
        "batch_bare": nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        "layer": on_tokens(trained(nn.LayerNorm(4))),
        "layer_bare": lambda x: F.layer_norm(x, x.shape[-2:]),
        "group": trained(nn.GroupNorm(2, 4)),
        "instance": trained(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
        "rms": on_tokens(trained(nn.RMSNorm(4, 1e-3))),
    }


def pooling():
    return {
        "max": nn.MaxPool2d(3, 2, 1),
        "max_of_ties": lambda x: F.max_pool2d(x.relu(), 2, 1, dilation=2, return_indices=True),
        "max_apart": nn.MaxPool2d(2, padding=1),
        "max_line": on_lines(nn.MaxPool1d(3, ceil_mode=True, return_indices=True)),
        "max_volume": on_volumes(nn.MaxPool3d(2)),
        "average": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "average_volume": Row(lambda x: F.avg_pool3d(x[:, None].double(), 2, divisor_override=3)),
        "adaptive": nn.AdaptiveAvgPool2d((3, 2)),
        "whole": nn.AdaptiveAvgPool2d(1),
        "adaptive_max": nn.AdaptiveMaxPool2d((2, 3), return_indices=True),
        "fractional": lambda x: F.fractional_max_pool2d(
            x[:2, :, :8, :6], (2, 3), (4, 3), None, True, x[:2, :, 0, :2].detach().sigmoid()
        ),
        "unfold": nn.Unfold(2, padding=1),
        "fold": lambda x: F.fold(x.flatten(2), (x.size(2) + 1, x.size(3) + 1), 2),
    }


def resizing():
    def sampled(mode, padding, align_corners):
        def function(x, grid):
            return F.grid_sample(x.double(), grid.double().expand(x.size(0), 3, 2, 2), mode, padding, align_corners)

        return Row(function, (3, 2, 2))

    return {
        "constant": lambda x: F.pad(x, (1, -2, 0, 3), value=2),
        "reflected": nn.ReflectionPad2d((2, 1, 0, 3)),
        "replicated": nn.ReplicationPad2d((2, 1, 0, 3)),
        "cropped_circle": nn.CircularPad2d((-1, 2, 1, 0)),
        "shuffled": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 2),
        "nearest": nn.Upsample(scale_factor=2),
        "nearest_exact": nn.Upsample((5, 11), mode="nearest-exact"),
        "bilinear": nn.Upsample((5, 11), mode="bilinear", align_corners=True),
        "bicubic": nn.Upsample((5, 11), mode="bicubic"),
        "antialiased": lambda x: F.interpolate(x.double(), (3, 11), mode="bilinear", antialias=True),
        # PyTorch cannot trace this gradient at symbolic sizes.
        "antialiased_cubic": lambda x: F.interpolate(
            x[:2, :, :8, :6].double(), scale_factor=0.5, mode="bicubic", antialias=True
        ),
        "grid": sampled("bilinear", "reflection", False),
        "nearest_grid": sampled("nearest", "zeros", True),
    }


def attention():
    def attend(x, *, kv_heads=4, **options):
        """The batch and the length vary, and the heads are 4 of width 3."""
        q, k, v = x[..., :3].contiguous(), x[:, :kv_heads, :, 1:4].flip(2), x[:, :kv_heads, :, 2:5].contiguous()
        return F.scaled_dot_product_attention(q, k, v, **options)

    def blind(x):
        """The first query sees no key."""
        return torch.ones(x.size(2), x.size(2), dtype=torch.bool).tril(-1)

    def spelled_out(x):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(x, attn_mask=blind(x))

    return {
        "causal": lambda x: attend(x, is_causal=True, scale=0.3),
        "blind": lambda x: attend(x, attn_mask=blind(x)),
        "grouped": lambda x: attend(x, kv_heads=2, enable_gqa=True),
        "learnt_bias": lambda x: attend(x, attn_mask=x[:, :, None, :, 0]),
        "spelled_out": spelled_out,
        "multi_head": on_tokens(nn.MultiheadAttention(4, 2, batch_first=True), lambda x, layer: layer(x, x, x)),
    }


def embeddings():
    def bags(x, layer, **options):
        return layer(labels(x)[0, 0, :5], torch.tensor([0, 2, 2, 5]), **options)

    return {
        "padded": Row(lambda x, layer: layer(labels(x)), nn.Embedding(5, 3, padding_idx=1)),
        "by_frequency": Row(lambda x, layer: layer(labels(x)), nn.Embedding(5, 3, scale_grad_by_freq=True)),
        "limited": Row(lambda x, layer: layer(labels(x)), nn.Embedding(5, 3, max_norm=1.2)),
        "one_hot": lambda x: F.one_hot(labels(x), 4) * x.movedim(1, -1),
        "mean_bags": Row(bags, nn.EmbeddingBag(4, 3, padding_idx=2, include_last_offset=True)),
        "max_bags": Row(bags, nn.EmbeddingBag(4, 3, mode="max", padding_idx=0)),
        "weighted_bags": Row(
            lambda x, layer: bags(x, layer, per_sample_weights=x[0, 0, 0, :5]), nn.EmbeddingBag(4, 3, mode="sum")
        ),
    }


def losses():
    def weight(x):
        return torch.arange(1, 5, dtype=x.dtype)

    return {
        "cross_entropy": lambda x: F.cross_entropy(x[:, :, 0, 0], labels(x)[:, 0, 0]),
        "ignoring": lambda x: F.cross_entropy(x, labels(x), weight(x), ignore_index=2),
        "smoothed": lambda x: F.cross_entropy(x, labels(x), reduction="none", label_smoothing=0.1),
        "soft": lambda x: F.cross_entropy(x, x.flip(0).softmax(1)),
        "one_sample": lambda x: F.nll_loss(x[0, :, 0, 0], labels(x)[0, 0, 0], weight(x), reduction="sum"),
        "margin": lambda x: F.multi_margin_loss(x[:, :, 0, 0].double(), labels(x)[:, 0, 0], 2, 1, weight(x).double()),
        "mse": lambda x: F.mse_loss(x, x.flip(0)),
        "smooth_l1": lambda x: F.smooth_l1_loss(x, x.flip(0), beta=0.5),
        "huber": lambda x: F.huber_loss(x, x.flip(0), reduction="none"),
        "binary": lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().flip(0).sigmoid()),
        "logits": lambda x: F.binary_cross_entropy_with_logits(x, x.flip(0).sigmoid(), pos_weight=weight(x)[2]),
    }


def recurrences():
    def steps(x, layer):
        return layer(x[:, :, :2, 0].mT)

    return {
        "lstm": Row(lambda x, layer: steps(x.detach(), layer), nn.LSTM(4, 3, batch_first=True, bidirectional=True)),
        "projected": Row(steps, nn.LSTM(4, 3, bias=False, batch_first=True, proj_size=2)),
        "gru": Row(steps, nn.GRU(4, 3, 2, batch_first=True)),
        "relu": Row(steps, nn.RNN(4, 3, nonlinearity="relu", batch_first=True)),
    }


FAMILIES = [activations, convolutions, normalizations, pooling, resizing, attention, embeddings, losses, recurrences]
