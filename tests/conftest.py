import collections
import gc
import itertools
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

import gradkiln as gk
from gradkiln.cli.main import main

# Seeded, so that a failure repeats. A long search sets GRADKILN_TEST_EXAMPLES.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("GRADKILN_TEST_EXAMPLES", "80")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# With PyTorch and numba loaded, the default spends a sixteenth of the time in collecting.
gc.set_threshold(50_000)

# Of the cases of a large table, an everyday run takes one in so many.
TABLE_STEP = 5


def pytest_collection_modifyitems(config, items):
    """Thin out the large tables, unless all cases are asked for or the run names its own tests."""
    wants_all = os.environ.get("GRADKILN_TEST_TABLES") == "all" or os.environ.get("GRADKILN_TEST_SWEEP")
    if wants_all or config.args_source is config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr:
        return
    counters = collections.defaultdict(itertools.count)
    cases = [item for item in items if item.get_closest_marker("table")]
    left_out = {item for item in cases if next(counters[item.function]) % TABLE_STEP}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="session")
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    gk.manual_seed(0)


@pytest.fixture
def prompt_shortcuts(monkeypatch):
    """Has every trace take its shortcut from the third call on. Gives a list that grows with each other call."""
    from gradkiln._capture.guarding.shortcut import steady

    in_full, note = [], steady.Shortcut.note
    monkeypatch.setattr(steady, "FEWEST_GUARDS", 0)
    monkeypatch.setattr(steady, "PATIENCE", 0)
    monkeypatch.setattr(steady.Shortcut, "note", lambda *args: (in_full.append(None), note(*args)))
    return in_full


@pytest.fixture
def torch():
    """PyTorch, seeded, for a test that is skipped without it."""
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture(params=["eager", "compiled"])
def jit(request):
    """What a test wraps its function in."""
    return gk.compile if request.param == "compiled" else lambda function: function


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command line in an empty folder, and returns its status and both outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    return lambda *arguments: (main(arguments), *capsys.readouterr())
