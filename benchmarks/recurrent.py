"""Recurrent layers, which run as loops: training on batches, and inference on one sequence."""

import time
from functools import partial

from runners import training_step
from workload import ADAM, inference, integers, normal, training

CLASSES = 10
# The steps, the features, the width of the state, the layers and the directions.
SIZES = {"small": (400, 16, 64, 1, 1), "medium": (100, 128, 256, 2, 1), "bidirectional": (150, 80, 192, 1, 2)}
BATCH = 32


def tagger(T, kind, features, width, layers, directions):
    """Return a recurrent layer with a class for each step."""

    class Tagger(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = getattr(T.nn, kind)(features, width, layers, bidirectional=directions == 2)
            self.head = T.nn.Linear(directions * width, CLASSES)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    return Tagger()


def train(kind, size, T):
    """Return a training step on a batch."""
    steps, features, *rest = size
    data = normal("x", steps, BATCH, features), integers("y", CLASSES, steps, BATCH)
    return training(T, tagger(T, kind, features, *rest), *data, ADAM)


def infer(kind, size, T):
    """Return inference on one sequence."""
    steps, features, *rest = size
    return inference(T, tagger(T, kind, features, *rest), normal("x", steps, 1, features))


def compile_seconds(kind, steps):
    """Return the time to trace, compile and load a training step. A first call would also run all those steps."""
    import gradkiln as gk
    from gradkiln._backend.compiling import compile_graph
    from gradkiln._capture.entry import capture_call

    # Loading the compiler is a fixed cost, which would flatter the ratio.
    gk.compile(gk.neg)(gk.ones(1))
    work = train(kind, (steps, *SIZES["medium"][1:]), gk)
    step, batch = training_step(gk, work.model, work.optimizer), tuple(map(gk.tensor, work.inputs))
    start = time.perf_counter()
    compile_graph(capture_call(step, batch).graph)
    return time.perf_counter() - start


WORKLOADS = {
    f"{make.__name__}_{kind.lower()}_{name}": partial(make, kind, size)
    for make in (train, infer)
    for kind in ("LSTM", "GRU")
    for name, size in SIZES.items()
}
