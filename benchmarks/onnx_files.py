"""Races ONNX files, compiled from the command line, against ONNX Runtime."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
from runners import OURS, Entrant, onnxruntime_call
from workload import integers


class FileEntrant(NamedTuple):
    """A runner, and the file that it loads."""

    runner: str
    name: str
    path: str
    inputs: tuple

    def load(self):
        """There is nothing to build."""
        return None, None

    def prepare(self, T, work):
        """Return a function that makes one call."""
        if self.runner == OURS:
            import gradkiln as gk

            program = gk.aot.load(self.path)
            return lambda: program(*self.inputs)
        return onnxruntime_call(self.path, self.inputs)


def _minilm(folder):
    from huggingface_hub import hf_hub_download

    mask = (np.arange(128) < 90)[None].astype(np.int64)
    path, inputs = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), (integers("x", 30522, 1, 128) * mask,)
    return path, (*inputs, mask, 0 * mask), ["--dim", "batch_size=1", "--dim", "sequence_length=128"]


def _resnet18(folder):
    T, work = Entrant("torch", "workloads", "infer_resnet18").load()
    T.onnx.export(work.model, (T.tensor(work.inputs[0]),), folder / "resnet18.onnx", verbose=False)
    return str(folder / "resnet18.onnx"), work.inputs, []


MODELS = {"all-MiniLM-L6-v2, 1 x 128 tokens": _minilm, "ResNet-18 from PyTorch, one image": _resnet18}


def entrants(name, folder):
    """Compile a model. Return ONNX Runtime and gradkiln on it, and the relative difference of their results."""
    (path, inputs, options), artifact = MODELS[name](folder), str(folder / "model.gk")
    command = [sys.executable, "-m", "gradkiln", "compile", path, *options, "-o", artifact]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    pair = FileEntrant("onnxruntime", name, path, inputs), FileEntrant(OURS, name, artifact, inputs)
    theirs, ours = (entrant.prepare(None, None)() for entrant in pair)
    return pair, np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
