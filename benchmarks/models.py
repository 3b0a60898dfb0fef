"""Models, written once against a PyTorch-style library `T`."""

import itertools
import math


def mlp(T, *widths):
    """Linear layers with ReLU between."""
    layers = []
    for n_in, n_out in itertools.pairwise(widths):
        layers += [T.nn.Linear(n_in, n_out), T.nn.ReLU()]
    return T.nn.Sequential(*layers[:-1])


def transformer(T, vocab, context, width, heads, depth, causal, head=True, cached=False):
    """A GPT-2-style stack. If `cached`, it takes the tokens' positions and writes their keys and values in place."""
    nn, F = T.nn, T.nn.functional

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            if cached:
                self.register_buffer("keys", T.zeros(1, heads, context, width // heads))
                self.register_buffer("values", T.zeros(1, heads, context, width // heads))

        def forward(self, x, position, mask):
            b, t, _ = x.shape
            q, k, v = (z.view(b, t, heads, -1).transpose(1, 2) for z in self.qkv(self.ln1(x)).split(width, dim=2))
            if cached:
                k, v = self.keys.index_copy_(2, position, k), self.values.index_copy_(2, position, v)
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
            x = x + self.out(y.transpose(1, 2).reshape(b, t, width))
            return x + self.down(F.gelu(self.up(self.ln2(x))))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.place = nn.Embedding(vocab, width), nn.Embedding(context, width)
            self.blocks = nn.ModuleList([Block() for _ in range(depth)])
            self.ln = nn.LayerNorm(width)

        def forward(self, ids, position=None):
            mask = (T.arange(context) <= position[:, None]).view(1, 1, -1, context) if cached else None
            x = self.token(ids) + self.place(position if cached else T.arange(ids.shape[1], device=ids.device))
            for block in self.blocks:
                x = block(x, position, mask)
            x = self.ln(x)
            return F.linear(x, self.token.weight) if head else x

    return Transformer()


def resnet(T, widths, blocks, classes, imagenet):
    """A ResNet of basic blocks, with the ImageNet stem or a plain one."""
    nn, F = T.nn, T.nn.functional

    def conv_bn(n_in, n_out, size, stride):
        return nn.Sequential(nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(n_out))

    class Block(nn.Module):
        def __init__(self, n_in, n_out, stride):
            super().__init__()
            self.a, self.b = conv_bn(n_in, n_out, 3, stride), conv_bn(n_out, n_out, 3, 1)
            self.skip = conv_bn(n_in, n_out, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            y = self.b(F.relu(self.a(x), inplace=True))
            y += self.skip(x)
            return y.relu_()

    n_in = widths[0]
    layers = [conv_bn(3, n_in, 7, 2) if imagenet else conv_bn(3, n_in, 3, 1), nn.ReLU(inplace=True)]
    layers.append(nn.MaxPool2d(3, 2, 1) if imagenet else nn.Identity())
    for n_out in widths:
        for _ in range(blocks):
            layers.append(Block(n_in, n_out, 1 if n_in == n_out else 2))
            n_in = n_out
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(n_in, classes))


def gated_rnn(T, n_in, hidden, classes):
    """A classifier of sequences."""

    class GatedRNN(T.nn.Module):
        """An LSTM cell written by hand and unrolled, as people write cells that no library has."""

        def __init__(self):
            super().__init__()
            self.gates, self.head = T.nn.Linear(n_in + hidden, 4 * hidden), T.nn.Linear(hidden, classes)

        def forward(self, xs):
            h, c = xs.new_zeros(xs.shape[1], hidden), xs.new_zeros(xs.shape[1], hidden)
            for x in xs.unbind(0):
                i, f, g, o = self.gates(T.cat([x, h], dim=1)).chunk(4, dim=1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            return self.head(h)

    return GatedRNN()


def mobile(T, stages, classes):
    """Inverted residual blocks around depthwise convolutions. A stage is a width, a kernel size and a stride."""
    nn = T.nn

    def unit(n_in, n_out, size=1, stride=1, groups=1):
        return nn.Conv2d(n_in, n_out, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(n_out)

    class Block(nn.Module):
        def __init__(self, n_in, n_out, size, stride):
            super().__init__()
            wide, self.skips = 4 * n_in, n_in == n_out and stride == 1
            depthwise = unit(wide, wide, size, stride, wide)
            self.body = nn.Sequential(*unit(n_in, wide), nn.SiLU(), *depthwise, nn.SiLU(), *unit(wide, n_out))

        def forward(self, x):
            return x + self.body(x) if self.skips else self.body(x)

    widths = [16, *(stage[0] for stage in stages)]
    blocks = [Block(n_in, *stage) for n_in, stage in zip(widths, stages, strict=False)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return nn.Sequential(*unit(3, 16, 3, 2), nn.SiLU(), *blocks, *head)


def spelled_out(T, vocab, context, width, heads, depth):
    """A Llama-style decoder whose attention and normalisation are written in small ops."""
    nn, F = T.nn, T.nn.functional

    def normalized(x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
            self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
            self.down = nn.Linear(3 * width, width, bias=False)
            self.register_buffer("visible", T.ones(context, context).tril())

        def forward(self, x):
            h = normalized(x)
            q, k, v = (f(h).view(*x.shape[:2], heads, -1).transpose(1, 2) for f in (self.q, self.k, self.v))
            scores = (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).masked_fill(self.visible == 0, -math.inf)
            x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(x.shape))
            h = normalized(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    return nn.Sequential(nn.Embedding(vocab, width), *(Block() for _ in range(depth)), nn.Linear(width, vocab))


def generator(T, *widths):
    """Transposed convolutions that double an image's size, as in a DCGAN."""
    nn = T.nn
    layers = [(nn.ConvTranspose2d(*pair, 4, 2, 1), nn.ReLU()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1], nn.Tanh())
