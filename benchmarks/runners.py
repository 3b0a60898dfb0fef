"""How each library runs a workload, at its best."""

import importlib
import os
from typing import NamedTuple

# torch.compile with the options that cost compile time. They do not always gain, so its defaults race too.
TUNED = "torch.compile tuned"
PEERS = "torch", "torch.compile", TUNED, "jax", "onnxruntime"
OURS, OURS_EAGER, OURS_CROWDED = "gradkiln", "gradkiln eager", "gradkiln on twice the threads"


class Entrant(NamedTuple):
    """A runner, and a workload by its module and name."""

    runner: str
    suite: str
    name: str

    @property
    def can_run(self):
        """Whether the runner supports the workload."""
        if self.runner == TUNED:
            return self.suite == "awkward"
        if self.runner == "torch.compile" and self.suite == "recurrent":
            return False  # it leaves these layers to eager mode
        if self.runner == "jax":
            return self.suite == "workloads" and self.name.startswith("train")
        # ONNX Runtime cannot keep a cache that is written in place.
        return self.runner != "onnxruntime" or not self.name.startswith(("train", "infer_decode"))

    def load(self):
        """Return the library that builds the model, and the workload."""
        T = importlib.import_module("gradkiln" if self.runner.startswith(OURS) else "torch")
        return T, importlib.import_module(self.suite).WORKLOADS[self.name](T)

    def prepare(self, T, work):
        """Return a function that makes one call."""
        if self.runner == "onnxruntime":
            return _in_onnxruntime(T, work)
        if self.runner == "jax":
            weights = {name: p.detach().numpy() for name, p in work.model.net.named_parameters()}
            return importlib.import_module("in_jax").stepper(self.name, weights, work.inputs, work.optimizer)
        if self.suite == "gpu":
            return _on_the_gpu(self.runner, T, work)
        return in_pytorch_style(self.runner, T, work)


def _in_onnxruntime(T, work):
    program = T.onnx.export(work.model, tuple(T.tensor(array) for array in work.inputs), verbose=False)
    function = onnxruntime_function(program.model_proto.SerializeToString())
    return lambda: function(*work.inputs)


def onnxruntime_function(model):
    """Return a function from the inputs to the first output of a model, given as a path or as bytes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options)
    names = [given.name for given in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def openvino_function(model):
    """The same in OpenVINO, for a model given as bytes. Left to itself, it would compute in `bfloat16` where it can."""
    import openvino

    core, threads = openvino.Core(), len(os.sched_getaffinity(0))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _on_the_gpu(runner, T, work):
    # By default PyTorch's convolutions round to TF32, which is not float32.
    T.backends.cudnn.allow_tf32, T.backends.cudnn.benchmark = False, True
    start = in_pytorch_style(runner, T, work, "cuda")

    def call():
        result = start()
        T.cuda.synchronize()
        return result

    return call


def in_pytorch_style(runner, T, work, device="cpu", marked=()):
    """Return a function that makes one call with PyTorch or gradkiln, by default on the workload's inputs.

    `marked` lists for each input the axes that gradkiln is to take as symbolic.
    """
    model, args = work.model.to(device), [T.tensor(array, device=device) for array in work.inputs]
    for x, axes in zip(args, marked, strict=False):
        for axis in axes:
            T.mark_dynamic(x, axis)
    is_ours = runner in (OURS, OURS_CROWDED)
    if runner == OURS_CROWDED:
        T.set_num_threads(2 * T.get_num_threads())
    if runner in ("torch.compile", TUNED):
        config = importlib.import_module("torch._inductor.config")
        config.freezing = work.optimizer is None
        config.max_autotune = config.cpp_wrapper = runner == TUNED
        model = T.compile(model)
    if work.optimizer is None:
        T.set_grad_enabled(False)
        model = T.compile(model, freeze=True) if is_ours else model
        return lambda *others: model(*(others or args))
    step = training_step(T, model, work.optimizer)
    run = T.compile(step) if is_ours else step
    return lambda *others: run(*(others or args))


def training_step(T, model, recipe):
    """Return a function that trains on one batch. `model` gives the loss, and `recipe` names the optimizer."""
    kind, options = recipe
    optimizer = getattr(T.optim, kind)(model.parameters(), **options, fused=True)

    def step(*batch):
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
