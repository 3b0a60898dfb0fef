"""Artifacts and C libraries hold a quantised weight once, and as narrow as it was."""

import pytest
from comparing import assert_same
from exporting import WIDEST

import gradkiln as gk
from gradkiln import nn
from gradkiln.aot._export import traced
from gradkiln.aot._plan import save_artifact, save_library

WORDS, WIDTH = 1024, 256


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, ids):
        return nn.functional.linear(self.layer(self.table(ids)), self.table.weight)


@pytest.mark.parametrize("scheme", ["bf16", "int4"])
def test_weights_are_stored_once_and_narrow(scheme, tmp_path):
    model, ids = gk.quantize(Tied(), scheme).eval(), gk.tensor([0, 65, WORDS - 1])
    stored = sum(tensor.numel() * tensor.element_size() for tensor in model.state_dict().values())
    plan = traced({"main": (model, ids)}, freeze=True)
    save_artifact(plan, [WIDEST], tmp_path / "model.gk")
    save_library(plan, [WIDEST], tmp_path / "library", "model")
    assert_same(gk.aot.load(tmp_path / "model.gk")(ids), model(ids).detach())
    # Code and the program's description take the rest.
    assert stored < (tmp_path / "model.gk").stat().st_size < stored + 60_000
    assert stored < (tmp_path / "library" / "model.safetensors").stat().st_size < stored + 10_000
