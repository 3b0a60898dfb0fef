"""Serves sentences of mixed lengths with all-MiniLM-L6-v2, compiled once from ONNX, and with ONNX Runtime."""

import importlib
import itertools
from typing import NamedTuple

import numpy as np
from onnx_files import compile_file, minilm_path
from race import resident_bytes
from runners import OURS, onnxruntime_function

SHORTEST, LONGEST, LARGEST_BATCH, REQUESTS = 2, 200, 4, 32
# With the fusions of its own optimizer for transformers, which a session does not apply by itself.
FUSED = "onnxruntime fused"
# How the length of each sentence is drawn.
LENGTHS = {
    "Uniform": lambda rng, count: rng.integers(SHORTEST, LONGEST + 1, count),
    "Log-uniform": lambda rng, count: np.geomspace(SHORTEST, LONGEST, 1000)[rng.integers(1000, size=count)].round(),
}


def _batch(rng, lengths):
    """Return the model's inputs for some sentences, padded to the longest of them."""
    mask = (np.arange(int(max(lengths))) < np.asarray(lengths)[:, None]).astype(np.int64)
    return rng.integers(1000, 30522, mask.shape) * mask, mask, 0 * mask


def requests(lengths):
    """Return the traffic, which depends on the name of its distribution alone."""
    rng = np.random.default_rng(0)
    return [_batch(rng, LENGTHS[lengths](rng, count)) for count in rng.integers(1, LARGEST_BATCH + 1, REQUESTS)]


def _server(runner, path):
    return importlib.import_module("gradkiln").aot.load(path) if runner == OURS else onnxruntime_function(path)


class TrafficEntrant(NamedTuple):
    """A runner, the distribution of lengths, and the file that the runner loads. A call serves all the requests."""

    runner: str
    name: str
    path: str

    def load(self):
        """There is nothing to build."""
        return None, None

    def prepare(self, T, work):
        """Return a function that makes one call, and gives the last result."""
        serve, traffic = _server(self.runner, self.path), requests(self.name)

        def call():
            for inputs in traffic:
                result = serve(*inputs)
            return result

        return call


def files(folder):
    """Return the file of each runner."""
    from onnxruntime.transformers.optimizer import optimize_model

    paths = {"onnxruntime": minilm_path(), FUSED: str(folder / "fused.onnx"), OURS: str(folder / "minilm.gk")}
    optimize_model(paths["onnxruntime"], "bert", num_heads=12, hidden_size=384).save_model_to_file(paths[FUSED])
    compile_file(paths["onnxruntime"], ["--dim", "batch_size=1..64", "--dim", "sequence_length=1..512"], paths[OURS])
    return paths


def largest_difference(paths, lengths):
    """Return how far any element of any of gradkiln's results is from ONNX Runtime's."""
    ours, theirs = (_server(runner, paths[runner]) for runner in (OURS, "onnxruntime"))
    return max(np.abs(ours(*inputs) - theirs(*inputs)).max() for inputs in requests(lengths))


def memory(runner, path):
    """Return the resident MiB after three lengths, among them the largest request, and after every length."""
    serve, rng, found = _server(runner, path), np.random.default_rng(0), []
    few = [(LARGEST_BATCH, length) for length in (SHORTEST, LONGEST // 2, LONGEST)]
    for shapes in (few, zip(itertools.cycle(range(1, LARGEST_BATCH + 1)), range(SHORTEST, LONGEST + 1))):
        for count, length in shapes:
            serve(*_batch(rng, [length] * count))
        found.append(resident_bytes() / 2**20)
    return found
