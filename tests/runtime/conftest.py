"""The points at which tests of threads stop a compile."""

import pytest
from threads import Pause

from gradkiln._capture import compiled


@pytest.fixture
def pause():
    return Pause()


@pytest.fixture
def in_passes(monkeypatch):
    """A pause between a trace and its passes."""
    pause = Pause()
    monkeypatch.setattr(compiled, "graph_listeners", [pause.here])
    return pause
