"""Whole models, and ways of calling layers with sizes, each of which one symbolic trace must serve."""

import copy
import math

import numpy as np
import pytest
from comparing import assert_same
from hardening import hardened, interpreted, size_reports
from layer_table import floats, forward_and_backward

import gradkiln as gk
from gradkiln import nn
from gradkiln.nn import functional as F
from gradkiln.utils.checkpoint import checkpoint


def check(model, calls, *, training=True, running=interpreted, exact=False):
    """Compare results, gradients and state with eager mode. Return the facts of the one trace."""
    twin = copy.deepcopy(model)

    def step(target, *args):
        if training:
            return forward_and_backward(gk, target, args, {}, [x for x in args if x.requires_grad])
        with gk.no_grad():
            return target(*args)

    compiled = gk.compile(lambda *args: step(model, *args), dynamic=True)
    with running():
        for arrays in calls:
            args = [gk.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
            assert_same(compiled(*args), step(twin, *args), exact=exact, where=str([x.shape for x in args]))
    if isinstance(model, nn.Module):
        assert_same(dict(model.state_dict()), dict(twin.state_dict()))
    first, *others = size_reports(compiled)
    assert not first.failure and not others, first
    return [fact for fact, _ in first.facts]


def images(*shapes):
    return [[floats(*shape)] for shape in shapes]


def unit(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.GroupNorm(2, after), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(unit(4 if level else 3, 4) for level in range(4))
        self.up = nn.ModuleList(nn.Conv2d(8, 4, 1) for _ in range(4))
        self.widen = nn.ModuleList(
            [
                nn.ConvTranspose2d(4, 4, 2, 2),
                nn.Upsample(scale_factor=2),
                nn.Upsample(scale_factor=2.0, mode="bilinear"),
                nn.Sequential(nn.Conv2d(4, 16, 1), nn.PixelShuffle(2)),
            ]
        )

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(gk.cat([widen(x), skips.pop()], 1))
        return x


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.main = nn.Sequential(unit(4, 8, 2), nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.shortcut = nn.Conv2d(4, 8, 1, 2)
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(checkpoint(self.main, x) + self.shortcut(x))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 8, padding_idx=0), nn.Embedding(64, 8)
        self.transformer = nn.Transformer(8, 2, 1, 1, 12, dropout=0.0, batch_first=True)

    def embed(self, tokens):
        return self.words(tokens) + self.places(gk.arange(tokens.size(1)))

    def forward(self, source, target):
        given, padding = target[:, :-1], source == 0
        hidden = self.transformer(
            self.embed(source),
            self.embed(given),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(given.size(1)),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )
        logits = F.linear(hidden, self.words.weight)
        return F.cross_entropy(logits.transpose(1, 2), target[:, 1:], ignore_index=0, label_smoothing=0.1)


def test_a_u_net_takes_all_multiples_of_16():
    check(UNet().double(), images((2, 3, 32, 48), (1, 3, 16, 16), (3, 3, 64, 16)))


@pytest.mark.parametrize("training", [True, False])
def test_a_resnet_takes_any_image(training):
    calls = images((2, 3, 32, 32), (1, 3, 37, 21), (5, 3, 1, 2), (0, 3, 9, 9))
    check(ResNet().double().train(training), calls, training=training, running=interpreted if training else hardened)


def test_an_encoder_and_a_decoder_take_two_lengths():
    tokens = np.random.default_rng(0).integers(1, 11, (4, 40))
    tokens[1:, 3::4] = 0
    sizes = (2, 5, 7), (1, 1, 2), (4, 33, 9), (3, 6, 7)
    check(Translator().double(), [[tokens[:n, :s].copy(), tokens[:n, -t:].copy()] for n, s, t in sizes])


def test_attention_takes_a_growing_cache_and_a_scale_that_follows_its_length():
    def attend(cache, new):
        keys = gk.cat([cache, new], 2)
        return F.scaled_dot_product_attention(new, keys, keys, scale=math.log(keys.size(2) + 1) / 4)

    check(attend, [[floats(2, 3, past, 4), floats(2, 3, new, 4)] for past, new in ((3, 2), (0, 9), (20, 1))])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, x.shape[2:]),
        lambda x: F.avg_pool2d(x, (x.size(2), 2)),
        lambda x: F.layer_norm(x, x.shape[1:]),
        lambda x: F.adaptive_avg_pool2d(x, (x.size(2) // 2, x.size(3) + 2)),
        lambda x: F.adaptive_max_pool2d(x, (x.size(3), 2)),
        lambda x: F.interpolate(F.avg_pool2d(x, 2), x.shape[2:], mode="bilinear"),
        lambda x: F.one_hot(x.argmax(-1), x.size(-1)) * x,
        lambda x: nn.utils.rnn.pad_sequence([x[0, 0].flatten(), x[0, :, 0].flatten()], padding_side="left"),
    ],
)
def test_sizes_may_be_settings(function):
    check(function, images((2, 3, 8, 6), (1, 2, 5, 9), (3, 7, 2, 2)))


def test_a_transposed_convolution_restores_odd_and_even_sizes():
    class Restoring(nn.ConvTranspose2d):
        def forward(self, x):
            return super().forward(F.max_pool2d(x, 3, 2, 1), output_size=x.shape) + x

    check(Restoring(2, 2, 3, 2, 1).double(), images((1, 2, 8, 7), (2, 2, 5, 10), (1, 2, 1, 2)))


def test_native_code_resizes_exactly_as_eager_mode():
    def resize(x):
        return [
            F.interpolate(x, 23),
            F.interpolate(x, 23, mode="linear"),
            F.interpolate(x, 23, mode="linear", align_corners=True),
            F.interpolate(x, scale_factor=0.6, mode="nearest-exact"),
            F.interpolate(x, scale_factor=1.1, mode="linear"),
        ]

    calls = [[floats(1, 2, length).astype(np.float32)] for length in (12, 2, 5, 23, 46, 90, 170, 1001)]
    # A length that stays the same must be copied, or else this would spread.
    for (x,) in calls:
        x[0, 0, 1] = np.inf
    check(resize, calls, training=False, running=hardened, exact=True)


@pytest.mark.parametrize(("factor", "traces"), [(1 / 3, 1), (0.3, 1), (1.7, 1), (math.sqrt(2), 1), (0.7, 2)])
def test_a_resized_length_rounds_as_a_float_does(factor, traces):
    compiled = gk.compile(lambda x: F.interpolate(x, scale_factor=factor), dynamic=True)
    with interpreted():
        for length in (4, 5, 29, 30, 33, 70, 90, 99, 100):
            assert compiled(gk.ones(1, 1, length)).size(2) == math.floor(length * factor)
    assert len(size_reports(compiled)) == traces


def test_a_factor_may_vary():
    compiled = gk.compile(F.interpolate, dynamic=True)
    with interpreted():
        for length, factor in ((4, 1.5), (9, 0.7), (9, 0.75), (5, 1.1)):
            x = gk.randn(1, 2, length)
            assert_same(compiled(x, None, factor, "linear"), F.interpolate(x, None, factor, "linear"), exact=True)


def test_layers_learn_no_fact_about_the_batch_or_the_length():
    model = nn.Sequential(nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0), nn.RMSNorm(8), nn.GLU()).double()
    assert check(model, images((3, 2, 4), (1, 1, 4), (0, 5, 4))) == ["args[0].shape[2] == 4"]
