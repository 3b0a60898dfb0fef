"""The main workloads with symbolic sizes, to race against their static selves."""

from typing import NamedTuple

import numpy as np
from runners import OURS, Entrant, in_pytorch_style

SYMBOLIC = "gradkiln symbolic"
# For each input, the axes that are symbolic: the batch, and the length or the size of an image.
AXES = {
    "train_tiny": ([0], [0]),
    "train_mlp": ([0], [0]),
    "train_gpt": ([0, 1], [0, 1]),
    "train_cnn": ([0, 2, 3], [0]),
    # Its loop over the steps is unrolled.
    "train_rnn": ([1], [0]),
    "infer_encoder": ([0, 1],),
    "infer_resnet18": ([0, 2, 3],),
    # Its cache holds one sequence.
    "infer_decode": ([1], [0]),
    "kernel_matmul": ([0], []),
    "kernel_rows": ([0], [0]),
}


def _resized(array, axes):
    """Return an input in which each of these axes has another size."""
    for axis in axes:
        size = array.shape[axis]
        array = array.take(np.arange(size * 3 // 4 or 3) % size, axis)
    return array


class SymbolicEntrant(NamedTuple):
    """gradkiln on a workload whose inputs are marked as varying."""

    name: str
    runner: str = SYMBOLIC

    def load(self):
        """Return the library and the workload."""
        return Entrant(OURS, "workloads", self.name).load()

    def prepare(self, T, work):
        """Return a function that makes one call."""
        return in_pytorch_style(OURS, T, work, marked=AXES[self.name])

    def examine(self, T, work, call):
        """Return whether the program also serves a call in which every marked size is another."""
        traces = T.debug.counters()["traces"]
        call(*(T.tensor(_resized(*pair)) for pair in zip(work.inputs, AXES[self.name], strict=True)))
        return T.debug.counters()["traces"] == traces
