"""`gradkiln dump` on IR text with symbols."""

import json

import pytest

from gradkiln.ir.parser import parse_graph

TEXT = """graph {
  symbol n(min=1, max=64, hint=8)
  input %x: f32[n,16]
  input %w: f32[16,32]
  %y: f32[n,32] = matmul(%x, %w)
  %z: f32[n,32] = softmax(%y, axis=0)
  return %z
}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "symbols.ir").write_text(TEXT)
    return str(tmp_path / "symbols.ir")


@pytest.mark.parametrize("stage", ["backward", "zero-init", "recognise", "simplify", "fuse", "alias", "memory"])
def test_symbols_stay_through_every_pass(run, file, stage):
    status, text, _ = run("dump", file, "--backward", "--after", stage)
    assert not status and "symbol n(min=1, max=64, hint=8)" in text and "f32[n,32]" in text
    assert [symbol.name for symbol in parse_graph(text).symbols] == ["n"]


def test_json_and_dot_show_symbols(run, file):
    data = json.loads(run("dump", file, "--after", "alias", "--format", "json")[1])
    assert data["symbols"] == [{"name": "n", "min": 1, "max": 64, "hint": 8}]
    assert (data["buffers"][0]["symbolic_bytes"], data["buffers"][0]["bytes"]) == ("64*n", 512)
    assert "f32[n,32]" in run("dump", file, "--after", "alias", "--format", "dot")[1]
