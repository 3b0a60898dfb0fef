"""Trains a small CNN to tell the direction of stripes. Stop it and run it again: it goes on from its checkpoint."""

import argparse
from pathlib import Path

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--checkpoint", type=Path, default="stripes.safetensors")
options = parser.parse_args()

gk.manual_seed(0)
labels, grid = gk.randint(4, (512,)), gk.arange(16)
angles = labels.view(-1, 1, 1, 1) * gk.pi / 4
stripes = (angles.cos() * grid + angles.sin() * grid[:, None] + 7 * gk.rand(512, 1, 1, 1)).sin()
loader = DataLoader(TensorDataset(stripes + gk.randn_like(stripes), labels), batch_size=32, shuffle=True)

model = nn.Sequential(
    nn.Conv2d(1, 16, 5),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(3),
    nn.Flatten(),
    nn.Dropout(0.2),
    nn.Linear(256, 4),
)
optimizer = gk.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = gk.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@gk.compile
def step(x, y):
    """Train on one batch, and return its loss."""
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


done = 0
if options.checkpoint.exists():
    saved = gk.load(options.checkpoint)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    # Shuffling and dropout both draw from the generator.
    gk.set_rng_state(saved["generator"])
    done = saved["epochs"]

for epoch in range(done + 1, options.epochs + 1):
    losses = [step(x, y).item() for x, y in loader]
    scheduler.step()
    states = {name: part.state_dict() for name, part in parts.items()}
    gk.save({**states, "generator": gk.get_rng_state(), "epochs": epoch}, options.checkpoint)
    print(f"epoch {epoch}: loss {sum(losses) / len(losses)}")
