"""Races ONNX files, compiled from the command line, against ONNX Runtime."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
from runners import OURS, Entrant, onnxruntime_function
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

            function = gk.aot.load(self.path)
        else:
            function = onnxruntime_function(self.path)
        return lambda: function(*self.inputs)


def minilm_path():
    """Return the ONNX file of all-MiniLM-L6-v2."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def compile_file(path, options, artifact):
    """Run `gradkiln compile`."""
    command = [sys.executable, "-m", "gradkiln", "compile", path, *options, "-o", artifact]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _minilm(folder):
    mask = (np.arange(128) < 90)[None].astype(np.int64)
    inputs = integers("x", 30522, 1, 128) * mask, mask, 0 * mask
    return minilm_path(), inputs, ["--dim", "batch_size=1", "--dim", "sequence_length=128"]


def _resnet18(folder):
    T, work = Entrant("torch", "workloads", "infer_resnet18").load()
    T.onnx.export(work.model, (T.tensor(work.inputs[0]),), folder / "resnet18.onnx", verbose=False)
    return str(folder / "resnet18.onnx"), work.inputs, []


MODELS = {"all-MiniLM-L6-v2, 1 x 128 tokens": _minilm, "ResNet-18 from PyTorch, one image": _resnet18}


def entrants(name, folder):
    """Compile a model. Return ONNX Runtime and gradkiln on it, and the relative difference of their results."""
    (path, inputs, options), artifact = MODELS[name](folder), str(folder / "model.gk")
    compile_file(path, options, artifact)
    pair = FileEntrant("onnxruntime", name, path, inputs), FileEntrant(OURS, name, artifact, inputs)
    theirs, ours = (entrant.prepare(None, None)() for entrant in pair)
    return pair, np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
