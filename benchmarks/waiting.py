"""Measures how long a training thread waits for a step while another thread compiles."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from models import transformer
from workload import ADAM, integers, training

import gradkiln as gk


class _Trainer:
    """A compiled step of a transformer, on batches so small that a wait stands out."""

    def __init__(self, depth):
        net = transformer(gk, vocab=65, context=16, width=64, heads=4, depth=depth, causal=True)
        work = training(gk, net, integers("x", 65, 2, 16), integers("y", 65, 2, 16), ADAM)
        self.model, self.batch = work.model, [gk.tensor(array) for array in work.inputs]
        self.optimizer = gk.optim.AdamW(self.model.parameters())

    @gk.compile
    def step(self, x, y):
        self.optimizer.zero_grad()
        self.model(x, y).backward()
        self.optimizer.step()


def _another_model(trainer):
    other = _Trainer(depth=24)
    return lambda: other.step(*other.batch)


def _evaluation(trainer):
    return lambda: gk.compile(gk.no_grad(trainer.model))(*trainer.batch)


def _new_shape(trainer):
    return lambda: trainer.step(*(tensor[:1].clone() for tensor in trainer.batch))


def _slow_python(trainer):
    return lambda: gk.compile(lambda x: x * sum(number % 7 for number in range(400_000)))(gk.ones(4))


CASES = {
    "The step of another model": _another_model,
    "The evaluation of its own model": _evaluation,
    "Its own step, for a new shape": _new_shape,
    "A function of slow Python": _slow_python,
}


def waits(case):
    """Return the seconds of the compile, and the median and the longest time between two steps meanwhile."""
    trainer = _Trainer(depth=8)
    first_call = CASES[case](trainer)
    trainer.step(*trainer.batch)

    def timed():
        start = time.perf_counter()
        first_call()
        return time.perf_counter() - start

    with ThreadPoolExecutor(1) as threads:
        ends = [time.perf_counter()]
        compiling = threads.submit(timed)
        while not compiling.done():
            trainer.step(*trainer.batch)
            ends.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return compiling.result(), statistics.median(gaps), max(gaps)
