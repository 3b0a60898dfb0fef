"""Races ONNX files, compiled from the command line, against ONNX Runtime."""

import os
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
    tolerance: float = 1e-4

    def load(self):
        """There is nothing to build."""
        return None, None

    def function(self):
        """Return the runner's function of the inputs."""
        if self.runner != OURS:
            return onnxruntime_function(self.path)
        import gradkiln as gk

        return gk.aot.load(self.path)

    def prepare(self, T, work):
        """Return a function that makes one call."""
        function = self.function()
        return lambda: function(*self.inputs)


def minilm_path(name="model"):
    """Return an ONNX file of all-MiniLM-L6-v2."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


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


def _piper(folder):
    """The artifact serves any length. The noise is off, so that both runners make the same sound."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    ids = np.zeros((1, 121), np.int64)
    ids[0, 1::2] = 14 + integers("x", 24, 60)
    return path, (ids, np.int64([121]), np.float32([0, 1, 0])), ["--dim", "batch_size=1"]


MODELS = {
    "all-MiniLM-L6-v2, 1 x 128 tokens": _minilm,
    "ResNet-18 from PyTorch, one image": _resnet18,
    "Piper voice, 60 phonemes": _piper,
}


def entrants(name, folder):
    """Compile a model. Return ONNX Runtime and gradkiln on it, and the relative difference of their results."""
    (path, inputs, options), artifact = MODELS[name](folder), str(folder / "model.gk")
    compile_file(path, options, artifact)
    pair = FileEntrant("onnxruntime", name, path, inputs), FileEntrant(OURS, name, artifact, inputs)
    theirs, ours = (entrant.prepare(None, None)() for entrant in pair)
    return pair, np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def _quantized_minilm(folder):
    """The sentences are random tokens, each with its own length."""
    path, inputs, options = _minilm(folder)
    masks = [(np.arange(128) < length)[None].astype(np.int64) for length in range(8, 128, 8)]
    others = [(integers(f"x{place}", 30522, 1, 128) * mask, mask, 0 * mask) for place, mask in enumerate(masks)]
    return path, minilm_path("model_quantized"), [inputs, *others], options


def _crops(count):
    """Return random squares of the photograph that comes with matplotlib, as ResNet takes them."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    photo, generator, crops = Image.open(get_sample_data("grace_hopper.jpg")), np.random.default_rng(0), []
    for side in generator.integers(224, min(photo.size), count):
        left, top = (generator.integers(size - side) for size in photo.size)
        pixels = np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        crops.append(((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None])
    return [np.ascontiguousarray(crop, np.float32) for crop in crops]


def _quantized_resnet50(folder):
    """Activations are unsigned and weights are signed, with a scale for each channel: ONNX Runtime's fastest on x86."""
    import torch
    import transformers
    from onnxruntime import quantization

    crops, path, small = _crops(32), str(folder / "resnet50.onnx"), str(folder / "resnet50_int8.onnx")
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.onnx.export(model, (torch.tensor(crops[0]),), path, input_names=["x"], external_data=False, verbose=False)

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"x": crop} for crop in crops[:16]])

        def get_next(self):
            return next(self.batches, None)

    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(path, small, Calibration(), quantization.QuantFormat.QDQ, per_channel=True, **types)
    return path, small, [(crop,) for crop in crops[16:]], []


QUANTIZED = {
    "all-MiniLM-L6-v2, dynamic int8, 1 x 128 tokens": _quantized_minilm,
    "ResNet-50, int8 QDQ, one image": _quantized_resnet50,
}


def quantized_entrants(name, folder):
    """Compile a quantised model. Return the two runners, their distances from float32, and the two files' sizes."""
    (original, path, calls, options), artifact = QUANTIZED[name](folder), str(folder / "model.gk")
    compile_file(path, options, artifact)
    pair = FileEntrant("onnxruntime", name, path, calls[0]), FileEntrant(OURS, name, artifact, calls[0])
    functions = onnxruntime_function(original), *(entrant.function() for entrant in pair)
    exact, *results = (np.stack([function(*inputs) for inputs in calls]) for function in functions)
    distances = [np.linalg.norm(result - exact) / np.linalg.norm(exact) for result in results]
    # One code that is rounded the other way changes many later ones, so the runners agree no better than with float32.
    pair = [entrant._replace(tolerance=2 * distances[0]) for entrant in pair]
    return pair, distances, [os.path.getsize(entrant.path) for entrant in pair]
