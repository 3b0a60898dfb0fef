import logging

import pytest

from gradkiln._capture.compiled import graph_listeners


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch = pytest.importorskip("torch")
    # pytest puts its handlers on each logger that does not propagate, and PyTorch then formats every graph for them.
    logger = logging.getLogger("torch.__trace")
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "handlers", [])
    # No test may find a C++ compiler.
    monkeypatch.setenv("PATH", "")
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def graphs():
    """The graphs that are compiled."""
    found = []
    graph_listeners.append(lambda name, forward, graph, device: found.append(graph))
    yield found
    graph_listeners.pop()
