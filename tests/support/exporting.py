"""Small programs for the tests of artifacts."""

import json
from types import SimpleNamespace

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.runtime.artifact import container
from gradkiln.runtime.targets import runnable_targets

WIDEST = runnable_targets()[-1]


def trainer(optimizer=lambda params: gk.optim.AdamW(params, lr=0.01)):
    """Return a seeded model with running statistics and dropout, its step and its prediction."""
    gk.manual_seed(1)
    model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(0.25), nn.Linear(9, 3))
    optimizer = optimizer(model.parameters())
    x, y = gk.randn(8, 6), gk.randint(3, (8,))

    def train(x, y):
        model.train()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    def predict(x):
        model.eval()
        return model(x).softmax(1)

    entries = {"train": (train, (x, y)), "predict": (predict, (x,))}
    return SimpleNamespace(model=model, optimizer=optimizer, x=x, y=y, train=train, predict=predict, entries=entries)


def exported(folder, *what, **options):
    """Export for the widest target alone, and load."""
    gk.aot.export(*what, folder / "model.gk", **{"targets": WIDEST, **options})
    return gk.aot.load(folder / "model.gk")


def resealed(folder, change, source):
    """Return the file with a changed manifest, and a right checksum."""
    arrays = container.unseal(source)
    change(manifest := json.loads(arrays["manifest"].tobytes()))
    arrays.pop("__padding__", None)
    container.seal(arrays | {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}).write(folder / "new")
    return (folder / "new").read_bytes()
