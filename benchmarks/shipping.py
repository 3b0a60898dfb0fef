"""Measures artifacts: their speed against the JIT's, the size of a C library, and the time to a first result."""

import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from race import ROUNDS, median_seconds
from runners import Entrant

EXAMPLES = Path(__file__).parents[1] / "examples"
_PROMPT = 64
_STARTS = {
    "ONNX Runtime": "import numpy, onnxruntime; x = numpy.load('x.npy'); options = onnxruntime.SessionOptions(); "
    "import os; options.intra_op_num_threads = len(os.sched_getaffinity(0)); "
    "session = onnxruntime.InferenceSession('model.onnx', options); "
    "print('output', session.run(None, {session.get_inputs()[0].name: x})[0][0, 0], flush=True)",
    "gradkiln in Python": "import numpy, gradkiln; x = numpy.load('x.npy'); "
    "print('output', gradkiln.aot.load('model.gk')(x)[0, 0], flush=True)",
}


def _alternating(*timers):
    rounds = [[timer() for timer in timers] for _ in range(2 * ROUNDS + 1)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def speeds(folder):
    """Return the name of each entry point, and the seconds of a call through the JIT and from an artifact."""
    import gradkiln as gk

    gk.set_grad_enabled(False)
    resnet, gpt = (runpy.run_path(str(EXAMPLES / name))["pretrained"]() for name in ("classify.py", "generate.py"))
    prompt = gk.randint(50000, (_PROMPT,)), gk.arange(_PROMPT)
    models = {
        "ResNet-18": {"classify": (resnet, (gk.randn(1, 3, 224, 224),))},
        "distilgpt2": {"prefill": (gpt, prompt), "decode": (gpt, (gk.tensor([464]), gk.tensor([_PROMPT])))},
    }
    rows = []
    for model, entries in models.items():
        gk.aot.export(entries, folder / "speed.gk", freeze=True)
        program = gk.aot.load(folder / "speed.gk")
        for name, (jit, args) in entries.items():
            calls = [lambda f=f, args=args: f(*args) for f in (jit, program[name])]
            np.testing.assert_allclose(calls[1](), calls[0](), rtol=1e-4, atol=1e-4)
            rows.append((f"{model}, {name}", *_alternating(*(lambda c=call: median_seconds(c) for call in calls))))
    return rows


def prepare_starts(folder):
    """Write ResNet-18 for ONNX Runtime, Python and C, and return the size of the shared library."""
    T, work = Entrant("torch", "workloads", "infer_resnet18").load()
    T.onnx.export(work.model, (T.tensor(work.inputs[0]),), folder / "model.onnx", verbose=False, external_data=False)
    np.save(folder / "x.npy", work.inputs[0])
    work.inputs[0].tofile(folder / "x.bin")
    gk, work = Entrant("gradkiln", "workloads", "infer_resnet18").load()
    gk.aot.export(work.model, work.inputs, folder / "model.gk", freeze=True)
    for command in (
        [sys.executable, "-m", "gradkiln", "compile", "model.gk", "--emit", "c", "-o", "."],
        ["cc", "-O2", "main.c", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", "main"],
    ):
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return (folder / "libmodel.so").stat().st_size


def starts(folder):
    """Return each runner's seconds from the start of a process until it prints its first result."""
    commands = {name: [sys.executable, "-c", script] for name, script in _STARTS.items()}
    commands["gradkiln in C"], logits = ["./main", "model.safetensors", "main", "x.bin"], []

    def timed(command):
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            line, seconds = process.stdout.readline(), time.perf_counter() - start
        logits.append(float(line.replace("(float32):", "").split()[1]))
        return seconds

    times = _alternating(*(lambda command=command: timed(command) for command in commands.values()))
    np.testing.assert_allclose(logits, logits[0], rtol=1e-3)
    return dict(zip(commands, times, strict=True))
