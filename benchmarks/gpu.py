"""The workloads that are raced on a CUDA device: the main training steps, and a GPT large enough to fill one."""

import workloads
from models import transformer
from workload import ADAMW, integers, training


def train_large_gpt(T):
    """A GPT of 8 layers and width 512, on 8,192 tokens a step."""
    net = transformer(T, vocab=8192, context=512, width=512, heads=8, depth=8, causal=True)
    return training(T, net, integers("x", 8192, 16, 512), integers("y", 8192, 16, 512), ADAMW)


WORKLOADS = {name: make for name, make in workloads.WORKLOADS.items() if name.startswith("train")}
WORKLOADS["train_large_gpt"] = train_large_gpt
