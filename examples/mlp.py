"""Trains a small classifier with a compiled step. Run it, or dump `model` or `step` with `gradkiln dump`."""

import gradkiln as gk
import gradkiln.nn.functional as F

gk.manual_seed(0)
model = gk.nn.Sequential(gk.nn.Linear(784, 128), gk.nn.ReLU(), gk.nn.Linear(128, 10))
optimizer = gk.optim.AdamW(model.parameters(), lr=1e-3)


@gk.compile
def step(x, y):
    """Train on one batch, and return its loss."""
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


if __name__ == "__main__":
    centres = gk.randn(10, 784)
    for number in range(51):
        labels = gk.randint(10, (64,))
        loss = step(centres[labels] + 3 * gk.randn(64, 784), labels)
        if number % 10 == 0:
            print(f"step {number:2}: loss {loss.item():.3f}")
