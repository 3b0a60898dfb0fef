"""Races models from `transformers`, unchanged, by both routes. A call serves all of a workload's batches."""

import importlib
from typing import NamedTuple

import numpy as np
from runners import OURS, onnxruntime_function, openvino_function, training_step
from workload import integers, normal

BACKEND = "gradkiln back end"
FROM_ONNX = {"onnxruntime": onnxruntime_function, "openvino": openvino_function}
PEERS = "torch", "torch.compile", *FROM_ONNX
MINILM, VOCABULARY, LONGEST = "sentence-transformers/all-MiniLM-L6-v2", 30_000, 512


class Pretrained(NamedTuple):
    """A model on the hub, its class in `transformers`, the field of its result, and batches of keyword arguments."""

    repository: str
    kind: str
    field: str
    batches: list
    part: str = ""


def _text(count, length):
    lengths = np.linspace(length, length // 2, count)
    mask = np.arange(length) < lengths[:, None]
    return {"input_ids": integers("text", VOCABULARY, count, length), "attention_mask": mask.astype(np.int64)}


_REQUESTS = [_text(1, length) for length in (9, 23, 14, 61, 17, 38, 11, 127, 29, 19, 83, 45)]
_LABELLED = [_text(8, length) | {"labels": integers("labels", 2, 8)} for length in (24, 41, 33)]
_PICTURE = [{"pixel_values": normal("picture", 1, 3, 224, 224)}]
_SOUND = [{"input_features": normal("sound", 1, 80, 3000)}]
WORKLOADS = {
    "infer_minilm": Pretrained(MINILM, "AutoModel", "last_hidden_state", _REQUESTS),
    "infer_dinov2": Pretrained("facebook/dinov2-small", "AutoModel", "pooler_output", _PICTURE),
    "infer_resnet50": Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", "logits", _PICTURE),
    "infer_whisper": Pretrained("openai/whisper-tiny", "AutoModel", "last_hidden_state", _SOUND, part="encoder"),
    "train_minilm": Pretrained(MINILM, "AutoModelForSequenceClassification", "loss", _LABELLED),
}


class PretrainedEntrant(NamedTuple):
    """A runner, and a workload's name."""

    runner: str
    name: str

    @property
    def trains(self):
        """Whether a call makes steps of AdamW."""
        return self.name.startswith("train")

    @property
    def can_run(self):
        """Whether the runner supports the workload."""
        return not (self.trains and self.runner in FROM_ONNX)

    def load(self):
        """Return PyTorch, and the model as a function of positional tensors. Dropout is off, so that results agree."""
        import torch
        import transformers

        work = WORKLOADS[self.name]
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)  # for the classifier, which is not pretrained
        whole = getattr(transformers, work.kind).from_pretrained(work.repository, dtype=torch.float32)

        class Positional(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = whole.get_submodule(work.part)

            def forward(self, *tensors):
                return self.net(**dict(zip(work.batches[0], tensors, strict=True)))[work.field]

        return torch, Positional().eval()

    def prepare(self, torch, model):
        """Return a function that serves every batch, and returns the last result."""
        batches = [tuple(batch.values()) for batch in WORKLOADS[self.name].batches]
        torch.set_grad_enabled(self.trains)
        if self.runner in FROM_ONNX:
            onnx = torch.onnx.export(_exported(torch, model, batches), verbose=False).model_proto
            run = FROM_ONNX[self.runner](onnx.SerializeToString())
        else:
            T, run = self._in_pytorch_style(torch, model, batches)
            batches = [[T.tensor(array) for array in batch] for batch in batches]
        return lambda: [run(*batch) for batch in batches][-1]

    def _in_pytorch_style(self, torch, model, batches):
        T, freeze = torch, not self.trains
        if self.runner == "torch.compile":
            importlib.import_module("torch._inductor.config").freezing = freeze
            model = torch.compile(model)
        elif self.runner == BACKEND:
            model = torch.compile(model, backend="gradkiln", options={"freeze": freeze})
        elif self.runner == OURS:
            T = importlib.import_module("gradkiln")
            T.set_grad_enabled(self.trains)
            model = T.from_torch(_exported(torch, model, batches))
        run = training_step(T, model, ("AdamW", {"lr": 2e-5})) if self.trains else model
        return T, T.compile(run, freeze=freeze, dynamic=len(batches) > 1) if self.runner == OURS else run


def _exported(torch, model, batches):
    length = torch.export.Dim("length", max=LONGEST)
    shapes = tuple({1: length} if len(batches) > 1 and array.ndim == 2 else None for array in batches[0])
    return torch.export.export(model, tuple(torch.tensor(array) for array in batches[0]), dynamic_shapes=(shapes,))
