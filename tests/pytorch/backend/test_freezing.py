"""The option `freeze`."""

import gc
import weakref

import pytest

from gradkiln.runtime.executable import Executable

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_backend import check_training, compiled  # noqa: E402

from gradkiln._pytorch.dynamo import part  # noqa: E402


def test_frozen_weights_are_never_stale(graphs):
    def new():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()

    def replace_data(model):
        model[0].bias.data = torch.randn(8)

    def train(model):
        model[1].train()(x)
        model.eval()

    changes = [
        lambda model: model[0].weight[2, 3].add_(1),
        lambda model: model[1].weight.data.mul_(2),
        lambda model: setattr(model[1], "bias", nn.Parameter(torch.randn(8))),
        replace_data,
        train,
    ]
    x, first, second = torch.randn(4, 8), new(), new()
    ours = compiled(lambda model, x: model(x), freeze=True)
    with torch.no_grad():
        for model in (first, second, first, second):
            assert_close(ours(model, x), model(x))
        assert [len(graph.inputs) for graph in graphs] == [1, 1]
        for change in changes:
            change(first)
            assert_close(ours(first, x), first(x))
        graphs.clear()
        for _ in range(5):
            changes[0](first)
            assert_close(ours(first, x), first(x))
        assert [len(graph.inputs) for graph in graphs] == [2]


def test_packed_weights_are_shared_and_go_with_the_model(monkeypatch):
    constants = []
    monkeypatch.setattr(
        part, "Executable", lambda p: constants.append(list(map(weakref.ref, p.constants))) or Executable(p)
    )
    model, ours = nn.Linear(128, 256, bias=False), compiled(lambda model, x: model(x), freeze=True)
    with torch.no_grad():
        for x in (torch.randn(rows, 128) for rows in (9, 23, 70)):
            assert_close(ours(model, x), model(x))
    (static,), (dynamic,) = constants
    assert static() is dynamic() and static().ctypes.data != model.weight.data_ptr()
    del model
    gc.collect()
    assert static() is None


def test_freezing_leaves_alone_what_is_trained():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    check_training(model, compiled(model, freeze=True), *torch.randn(2, 5, 4), atol=1e-4, rtol=1e-4)
