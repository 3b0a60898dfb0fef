"""What a workload is. Weights and data come from NumPy seeds, so every library starts from the same numbers."""

import math
import zlib
from typing import NamedTuple

import numpy as np

ADAM = "Adam", {"lr": 1e-3}
ADAMW = "AdamW", {"lr": 1e-3, "weight_decay": 0.01}
SGD = "SGD", {"lr": 0.01, "momentum": 0.9}


class Workload(NamedTuple):
    """A model and its inputs. With an `optimizer`, the model returns a loss and a call is a training step."""

    model: object
    inputs: tuple
    optimizer: tuple | None = None


def normal(name, *shape):
    """Return floats that depend on `name` alone."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, dtype=np.float32)


def integers(name, high, *shape):
    """Return integers below `high` that depend on `name` alone."""
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, high, shape)


def _seeded(T, model):
    with T.no_grad():
        for name, parameter in model.named_parameters():
            value = normal(name, *parameter.shape)
            value *= 1 / math.sqrt(value[0].size) if value.ndim > 1 else 0.05
            if value.ndim == 1 and name.endswith("weight"):
                value += 1
            parameter.copy_(T.from_numpy(value))
    return model


def training(T, net, x, classes, optimizer):
    """Train `net` on cross-entropy."""

    class Classifier(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, target):
            return T.nn.functional.cross_entropy(self.net(x).flatten(0, -2), target.flatten())

    return Workload(_seeded(T, Classifier()), (x, classes), optimizer)


def inference(T, net, *inputs):
    """Run `net` with fixed weights."""
    return Workload(_seeded(T, net).eval(), inputs)


def kernel(T, function, *shapes):
    """Apply `function` to floats of these shapes."""

    class Function(T.nn.Module):
        def forward(self, *args):
            return function(*args)

    return inference(T, Function(), *(normal(str(number), *shape) for number, shape in enumerate(shapes)))
