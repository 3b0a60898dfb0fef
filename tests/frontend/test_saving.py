"""`save` and `load`."""

import collections
import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln.ir.types import DTYPES


def state(T):
    """One of everything that both libraries can store. `stored/format-1.safetensors` holds it, and never changes."""
    base = T.arange(12.0).reshape(3, 4)
    weight = T.nn.Parameter(T.ones(2))
    return {
        "views": [base, base.t(), base[1:, ::2], base[0].expand(2, 4)],
        "tied": (weight, weight),
        "dtypes": collections.OrderedDict((d.name, T.tensor([0, 3]).to(getattr(T, d.name))) for d in DTYPES.values()),
        "edges": [T.zeros(0, 3), T.tensor(2.5, requires_grad=True)],
        3: [None, True, 2**70, -0.0, float("inf"), "é\n", b"\0", {1}, T.Size([2]), T.float16, T.device("cpu")],
        ("numpy",): [np.float32(0.1), np.arange(6, dtype=np.uint16).reshape(2, 3).T],
    }


def described(value):
    if isinstance(value, gk.Tensor):
        return type(value), value.dtype, value.shape, value.requires_grad, value.tolist()
    if isinstance(value, dict | list | tuple):
        return type(value), [described(item) for item in (value.items() if isinstance(value, dict) else value)]
    return repr(value)


def assert_is_the_state(loaded):
    assert described(loaded) == described(state(gk)) and loaded["tied"][0] is loaded["tied"][1]
    base, transposed, part, expanded = loaded["views"]
    base += 100
    assert (transposed[3, 2], part[1, 1], expanded[1, 3]) == (111, 110, 103)


def saved(value):
    gk.save(value, stream := io.BytesIO())
    return stream.getvalue()


def test_a_round_trip_keeps_values_types_and_sharing(tmp_path):
    gk.save(state(gk), tmp_path / "state")
    assert_is_the_state(gk.load(str(tmp_path / "state")))
    assert_is_the_state(gk.load(io.BytesIO(saved(state(gk)))))


def test_format_version_1_loads():
    assert_is_the_state(gk.load(Path(__file__).with_name("stored") / "format-1.safetensors"))


def test_a_newer_format_is_refused():
    data = safetensors.numpy.save({}, {"gradkiln.version": "99"})
    with pytest.raises(RuntimeError, match="format version 99"):
        gk.load(io.BytesIO(data))


def test_a_generator_goes_on_where_it_was():
    generator = gk.Generator().manual_seed(3)
    gk.rand(5, generator=generator)
    assert gk.rand(4, generator=gk.load(io.BytesIO(saved(generator)))).equal(gk.rand(4, generator=generator))


def test_a_slice_is_stored_without_the_rest_of_its_base():
    assert len(saved(gk.zeros(100_000)[::50_000])) < 1000


def test_state_dicts_pass_to_and_from_the_safetensors_library():
    model = gk.nn.Linear(3, 2)
    arrays = safetensors.numpy.load(saved(model.state_dict()))
    assert {key: array.tolist() for key, array in arrays.items()} == {
        k: v.tolist() for k, v in model.named_parameters()
    }
    loaded = gk.load(io.BytesIO(safetensors.numpy.save(arrays)))
    assert loaded["weight"].add_(1).equal(model.weight + 1)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_from_pytorch_loads(protocol):
    torch = pytest.importorskip("torch")
    torch.save(state(torch), stream := io.BytesIO(), pickle_protocol=protocol)
    assert_is_the_state(gk.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True))


def test_training_goes_on_from_a_checkpoint_of_pytorch(tmp_path):
    torch = pytest.importorskip("torch")

    def set_up(T):
        model = T.nn.Sequential(T.nn.Linear(3, 4), T.nn.BatchNorm1d(4), T.nn.Tanh())
        optimizer = T.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step():
            optimizer.zero_grad()
            (loss := model(T.arange(15.0).reshape(5, 3).sin()).exp().mean()).backward()
            optimizer.step()
            return loss.item()

        return (model, optimizer), step

    (theirs, their_step), (ours, our_step) = set_up(torch), set_up(gk)
    their_step()
    torch.save([part.state_dict() for part in theirs], tmp_path / "checkpoint.pt")
    for part, saved_state in zip(ours, gk.load(tmp_path / "checkpoint.pt"), strict=True):
        part.load_state_dict(saved_state)
    assert [our_step() for _ in range(3)] == pytest.approx([their_step() for _ in range(3)], 1e-5)


def archive(**members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name, data in members.items():
            file.writestr(f"archive/{name}.pkl", data)
    return stream.getvalue()


def test_nothing_in_a_file_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(pickle.UnpicklingError, match=r"needs \w+\.mkdir"):
        gk.load(io.BytesIO(archive(data=pickle.dumps(MakesAFolder()))), weights_only=False)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "truncated"),
        (saved(gk.ones(100))[:-1], "truncated"),
        (saved(gk.ones(100))[:40], "truncated"),
        (archive(data=pickle.dumps([1]))[:-30], "truncated"),
        (archive(other=b""), "no data.pkl"),
        (archive(data=b"", constants=b""), "TorchScript"),
        (b"version https://git-lfs.github.com/spec/v1", "neither a safetensors file nor"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "legacy format"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_damaged_or_foreign_file_is_named_with_the_cause(tmp_path, data, cause):
    (tmp_path / "weights").write_bytes(data)
    with pytest.raises(RuntimeError, match=f"cannot load .*weights: .*{cause}"):
        gk.load(tmp_path / "weights")


def test_a_tensor_cannot_reach_outside_its_entry():
    record = {"entry": "x", "shape": [5], "strides": [1], "offset": 0, "parameter": False, "requires_grad": False}
    structure = json.dumps({"root": {"tensor": 0}, "tensors": [record]})
    data = safetensors.numpy.save({"x": np.zeros(4)}, {"gradkiln.version": "1", "gradkiln.structure": structure})
    with pytest.raises(RuntimeError, match="reaches outside"):
        gk.load(io.BytesIO(data))


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space")

    gk.save(1, tmp_path / "state")
    with pytest.raises(TypeError, match=r"obj\['model'\], which is a ReLU; save its state_dict"):
        gk.save({"model": gk.nn.ReLU()}, tmp_path / "state")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        gk.save(2, tmp_path / "state")
    assert gk.load(tmp_path / "state") == 1 and os.listdir(tmp_path) == ["state"]


def test_saving_is_refused_in_a_compiled_function(tmp_path):
    with pytest.raises(gk.CompileError, match="call it outside"):
        gk.compile(lambda x: gk.save(x, tmp_path / "state"))(gk.ones(1))
