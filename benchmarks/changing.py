"""Loops whose sizes and numbers change on each step, written with no thought of a compiler."""

import statistics
import time
import warnings

import numpy as np
from costs import in_a_new_process
from models import transformer
from workload import inference

VOCABULARY, BLOCK_SIZE, TOKENS, STEPS = 65, 64, 200, 30
EAGER, DEFAULT, STATIC = "eager", "compiled", "dynamic=False"


def _gpt(T, depth):
    return inference(T, transformer(T, VOCABULARY, BLOCK_SIZE, width=128, heads=4, depth=depth, causal=True)).model


def sampling(T, compiled):
    """Yield after each token of nanoGPT's loop, whose context grows until it is cropped."""
    model, ids = compiled(_gpt(T, depth=4)), T.zeros(1, 1, dtype=T.long)
    T.set_grad_enabled(False)
    for _ in range(TOKENS):
        context = ids if ids.size(1) <= BLOCK_SIZE else ids[:, -BLOCK_SIZE:]
        chances = T.nn.functional.softmax(model(context)[:, -1, :] / 0.8, dim=-1)
        ids = T.cat((ids, T.multinomial(chances, num_samples=1)), dim=1)
        yield


def training(T, compiled):
    """Yield after each step on a batch of a new size and length, with a penalty whose weight grows."""
    model, rng = _gpt(T, depth=2).train(), np.random.default_rng(0)
    optimizer = T.optim.AdamW(model.parameters(), lr=1e-3)

    @compiled
    def step(x, y, weight):
        optimizer.zero_grad()
        logits = model(x).flatten(0, 1)
        loss = T.nn.functional.cross_entropy(logits, y.flatten()) + weight * logits.logsumexp(-1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for number in range(STEPS):
        text = rng.integers(VOCABULARY, size=(rng.integers(8, 17), rng.integers(16, BLOCK_SIZE + 1) + 1))
        step(T.tensor(text[:, :-1]), T.tensor(text[:, 1:]), 1e-4 * (number + 1))
        yield


LOOPS = {f"Sampling {TOKENS} tokens": sampling, f"{STEPS} steps of training": training}


def _run(loop, way):
    import gradkiln as T

    # Of the traces that dynamic=False keeps making.
    warnings.simplefilter("ignore" if way == STATIC else "default")
    T.manual_seed(0)
    dynamic = False if way == STATIC else None
    steps = loop(T, lambda function: function if way == EAGER else T.compile(function, dynamic=dynamic))
    ends = [time.perf_counter(), *(time.perf_counter() for _ in steps)]
    return T.debug.counters()["traces"], ends[-1] - ends[0], statistics.median(np.diff(ends))


def figures(loop):
    """Return for each way its traces, the seconds of the loop with an empty compile cache, and those of a step."""
    runs = {}
    for way in (EAGER, DEFAULT, EAGER, DEFAULT, STATIC, DEFAULT, EAGER):
        runs.setdefault(way, []).append(in_a_new_process(_run, loop, way))
    return {way: np.median(found, axis=0) for way, found in runs.items()}
