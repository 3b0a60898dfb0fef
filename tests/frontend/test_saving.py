"""`save` and `load`."""

import collections
import io
import itertools
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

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


@pytest.mark.parametrize(
    "views",
    [
        lambda w: w.chunk(3, 1),
        lambda w: (w[:, ::2], w[:, 1::2]),
        lambda w: (w[:, :4], w[:, 2:], w[1]),
        lambda w: (w.t(), w, w[0].expand(3, 6)),
        lambda w: (w.view(-1), w, w.view(3, 4)),
    ],
    ids=["chunks", "alternate", "overlapping", "transposed", "reshaped"],
)
def test_other_readers_find_every_view_and_load_keeps_what_they_share(views):
    originals = {f"view{n}": view for n, view in enumerate(views(gk.arange(12.0).view(2, 6)))}
    found, loaded = safetensors.numpy.load(data := saved(originals)), gk.load(io.BytesIO(data))
    assert {name: found[name].tolist() for name in originals} == {k: v.tolist() for k, v in originals.items()}
    for tensors in (originals, loaded):
        tensors["view0"] += 100
    assert described(loaded) == described(originals)


def test_tied_weights_are_stored_once_under_the_first_name():
    weight = gk.randn(3, 2)
    data = saved({"embedding": weight.t(), "head": weight.t()})
    assert {name: x.tolist() for name, x in safetensors.numpy.load(data).items()} == {"embedding": weight.t().tolist()}
    loaded = gk.load(io.BytesIO(data))
    assert loaded["embedding"].add_(1).equal(loaded["head"])


def test_neither_chunks_nor_sliding_windows_swell_a_file():
    series = gk.arange(50_000.0)
    for views in series.view(-1, 10).chunk(5, 1), [series[start : start + 40_000] for start in range(20)]:
        assert len(data := saved(views)) < 1.05 * 4 * len(series)
        assert all(ours.equal(view) for ours, view in zip(gk.load(io.BytesIO(data)), views, strict=True))


def test_no_flipped_bit_changes_what_is_loaded():
    value = {"weight": gk.arange(4.0), "step": 17, "counts": np.int32([1, 2])}
    data, harmless = saved(value), []
    for place, bit in itertools.product(range(len(data)), range(8)):
        try:
            loaded = gk.load(io.BytesIO(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]))
        except RuntimeError as error:
            assert str(error).startswith("cannot load")
        else:
            assert described(loaded) == described(value)
            harmless.append(place)
    # Only in the names that nothing depends on.
    spans = [range(at := data.index(text), at + len(text)) for text in (b'"format":"pt"', b"gradkiln.xxh3")]
    assert all(any(place in span for span in spans) for place in harmless)


def test_the_checksum_is_as_the_manual_says_and_outlives_new_metadata(tmp_path):
    gk.save({"b": gk.ones(2, 3), "a": np.int8([7])}, path := tmp_path / "state")
    with safetensors.safe_open(path, "numpy") as file:
        metadata, arrays = file.metadata(), safetensors.numpy.load_file(path)
    covered = f"1\0{metadata['gradkiln.structure']}\0a\0I8\x001\0\x07b\0F32\x002,3\0".encode() + arrays["b"].tobytes()
    assert metadata["gradkiln.xxh3"] == xxhash.xxh3_64_hexdigest(covered)
    safetensors.numpy.save_file(arrays, path, metadata | {"author": "someone"})
    assert gk.load(path)["a"] == 7
    safetensors.numpy.save_file(arrays | {"a": np.int8([8])}, path, metadata)
    with pytest.raises(RuntimeError, match=r"cannot load .*state: .*checksum is wrong"):
        gk.load(path)


def test_a_name_need_not_be_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    gk.save({name: gk.ones(1)}, os.fsencode(tmp_path / name))
    assert gk.load(tmp_path / name)[name] == gk.load(os.fsencode(tmp_path / name))[name] == 1


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_from_pytorch_loads(protocol):
    torch = pytest.importorskip("torch")
    torch.save(state(torch), stream := io.BytesIO(), pickle_protocol=protocol)
    assert_is_the_state(gk.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True))


def test_pytorchs_crcs_are_checked_only_if_it_wrote_them(request):
    torch = pytest.importorskip("torch")
    torch.save(torch.full((4,), 3.0), stream := io.BytesIO())
    with pytest.raises(RuntimeError, match="Bad CRC"):
        gk.load(io.BytesIO(stream.getvalue().replace(np.float32(3).tobytes(), np.float32(2).tobytes())))
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(False)
    torch.save(state(torch), stream := io.BytesIO())
    assert not any(member.CRC for member in zipfile.ZipFile(stream).infolist())
    assert_is_the_state(gk.load(io.BytesIO(stream.getvalue())))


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


def test_objects_that_version_0_1_0_pickled_load():
    model, optimizer, generator, rotation = pickle.loads((Path(__file__).parent / "stored/0.1.0.pickle").read_bytes())
    model(gk.ones(2)).sum().backward()
    optimizer.step()
    assert model(gk.ones(2)).tolist() == [1.5]
    assert gk.equal(gk.rand(2, generator=generator), gk.rand(2, generator=gk.Generator().manual_seed(3)))
    assert gk.view_as_real(rotation * rotation).tolist() == [[4, 0]]
