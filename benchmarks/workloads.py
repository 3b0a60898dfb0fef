"""The ten main workloads."""

import numpy as np
from models import gated_rnn, mlp, resnet, transformer
from workload import ADAM, ADAMW, SGD, inference, integers, kernel, normal, training


def train_tiny(T):
    """An MLP so small that the cost of a call dominates."""
    return training(T, mlp(T, 32, 64, 64, 4), normal("x", 32, 32), integers("y", 4, 32), ADAM)


def train_mlp(T):
    """An MLP of MNIST's size."""
    return training(T, mlp(T, 784, 512, 512, 10), normal("x", 128, 784), integers("y", 10, 128), ADAM)


def train_gpt(T):
    """A GPT of the demo's size."""
    net = transformer(T, vocab=65, context=64, width=128, heads=4, depth=4, causal=True)
    return training(T, net, integers("x", 65, 12, 64), integers("y", 65, 12, 64), ADAMW)


def train_cnn(T):
    """A small ResNet on images of CIFAR's size."""
    net = resnet(T, (16, 32, 64), blocks=1, classes=10, imagenet=False)
    return training(T, net, normal("x", 32, 3, 32, 32), integers("y", 10, 32), SGD)


def train_rnn(T):
    """An unrolled recurrence of 32 steps."""
    return training(T, gated_rnn(T, 64, 128, 10), normal("x", 32, 32, 64), integers("y", 10, 32), ADAM)


def infer_encoder(T):
    """An encoder of MiniLM's size on 128 tokens."""
    net = transformer(T, vocab=30522, context=512, width=384, heads=12, depth=6, causal=False, head=False)
    return inference(T, net, integers("x", 30522, 1, 128))


def infer_resnet18(T):
    """ResNet-18 on one image."""
    net = resnet(T, (64, 128, 256, 512), blocks=2, classes=1000, imagenet=True)
    return inference(T, net, normal("x", 1, 3, 224, 224))


def infer_decode(T):
    """One token from a decoder of distilgpt2's size."""
    net = transformer(T, vocab=50257, context=256, width=768, heads=12, depth=6, causal=False, cached=True)
    return inference(T, net, integers("x", 50257, 1, 1), np.array([200]))


def kernel_matmul(T):
    """One product of square matrices."""
    return kernel(T, lambda a, b: a @ b, (1024, 1024), (1024, 1024))


def kernel_rows(T):
    """A sum, layer norm, GELU and softmax over rows."""
    F = T.nn.functional
    return kernel(T, lambda a, b: F.softmax(F.gelu(F.layer_norm(a + b, (1000,))), dim=-1), (2048, 1000), (2048, 1000))


WORKLOADS = {
    make.__name__: make
    for make in (
        *(train_tiny, train_mlp, train_gpt, train_cnn, train_rnn),
        *(infer_encoder, infer_resnet18, infer_decode, kernel_matmul, kernel_rows),
    )
}
