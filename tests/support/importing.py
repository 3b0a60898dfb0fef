"""Small PyTorch models for the tests of `from_torch`, and comparisons with them."""

import dataclasses

import numpy as np
import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")
export = torch.export.export


@dataclasses.dataclass
class Report:
    loss: object = None
    scores: object = None
    extra: object = None


torch.export.register_dataclass(Report, serialized_type_name="no_such_package.Report")


@pytest.fixture(autouse=True)
def seeded_pytorch():
    torch.manual_seed(0)


def module_of(forward, **members):
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def ours(x):
    return gk.tensor(x.detach().numpy())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().numpy(), expected.detach().numpy(), rtol=1e-4, atol=1e-6, strict=True)


def assert_same_state(imported, model):
    assert list(imported.state_dict()) == list(model.state_dict())
    for key, value in model.state_dict().items():
        assert_close(imported.state_dict()[key], value)


def from_file(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return gk.from_torch(folder / "model.pt2")


ROUTES = {
    "module": lambda model, args, _: gk.from_torch(model, args),
    "strict": lambda model, args, _: gk.from_torch(export(model, args, strict=True)),
    "file": lambda model, args, folder: from_file(export(model, args), folder),
}
