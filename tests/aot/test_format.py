"""Artifacts of released versions open, and damaged ones are refused before any code is loaded."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from exporting import WIDEST
from hypothesis import given, settings
from hypothesis import strategies as st

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln.cli.main import main
from gradkiln.runtime import executable
from gradkiln.runtime.artifact import container

# Two entry points over `Sequential(Linear(3, 4), Tanh(), Linear(4, 2))`, exported with `freeze=True` for every target.
# The first layer has the weight `arange(12) / 12` and no bias, and SGD with a momentum of 0.9 trains the second.
VERSION_1 = Path(__file__).parent / "stored" / "format-1.gk"
WHOLE = VERSION_1.read_bytes()


@pytest.mark.parametrize("rebuilt", [False, True])
def test_version_1_opens_and_trains(tmp_path, rebuilt):
    assert not rebuilt or main(["compile", str(VERSION_1), "--target", WIDEST, "-o", str(tmp_path / "new.gk")]) == 0
    program = gk.aot.load(tmp_path / "new.gk" if rebuilt else VERSION_1)
    head, x, y = gk.nn.Linear(4, 2), gk.randn(5, 3), gk.tensor([0, 1, 1, 0, 1])
    head.load_state_dict({name: program.state_dict()[f"2.{name}"] for name in ("weight", "bias")})
    optimizer, hidden = gk.optim.SGD(head.parameters(), 0.5, 0.9), F.linear(x, gk.arange(12).view(4, 3) / 12).tanh()
    program.set_learning_rate(0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := F.cross_entropy(head(hidden), y)).backward()
        optimizer.step()
        assert program["train"](x, y).allclose(loss, atol=1e-6)
    assert program["predict"](x).allclose(head(hidden), atol=1e-6) and program.frozen == ("0.weight",)


def test_the_safetensors_library_reads_an_artifact():
    assert safetensors.numpy.load_file(VERSION_1)["state/2.weight"].shape == (2, 4)


def refusal(folder, data):
    (folder / "bad.gk").write_bytes(data)
    with mock.patch.object(executable, "load_object") as load, pytest.raises(gk.aot.ArtifactError) as caught:
        gk.aot.load(folder / "bad.gk")
    assert not load.called and str(caught.value).startswith(f"cannot load {folder / 'bad.gk'}: it")
    return str(caught.value)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


PLACES = st.integers(0, 200) | st.integers(0, len(WHOLE) - 1) | st.integers(len(WHOLE) - 200, len(WHOLE) - 1)


@given(PLACES)
def test_a_truncated_file_is_refused(folder, length):
    assert "truncated" in refusal(folder, WHOLE[:length])


@given(PLACES, st.integers(1, 255))
@settings(max_examples=300)
def test_an_altered_byte_is_refused(folder, place, bits):
    refusal(folder, WHOLE[:place] + bytes([WHOLE[place] ^ bits]) + WHOLE[place + 1 :])


def test_other_files_are_refused(folder):
    assert "version 3, but this gradkiln reads up to 2" in refusal(folder, WHOLE.replace(b'format":"1', b'format":"3'))
    assert "instead of" in refusal(folder, WHOLE + b"\n")
    assert "does not begin as" in refusal(folder, safetensors.numpy.save({"x": np.zeros(99)}))
    gk.aot.load(VERSION_1).save_state(folder / "state")
    assert "only state" in refusal(folder, (folder / "state").read_bytes())


def test_load_verifies_a_saved_state(tmp_path):
    (program := gk.aot.load(VERSION_1)).save_state(path := tmp_path / "state")
    assert gk.load(path)["2.bias"].tolist() == program.state_dict()["2.bias"].tolist()
    whole = path.read_bytes()
    for altered in (whole[:-1] + bytes([whole[-1] ^ 0x40]), whole.replace(b"2.bias", b"3.bias")):
        path.write_bytes(altered)
        with pytest.raises(RuntimeError, match="its checksum is wrong"):
            gk.load(path)


def resealed(folder, change):
    """Return the file with a changed manifest, and a right checksum."""
    arrays = container.unseal(VERSION_1)
    change(manifest := json.loads(arrays["manifest"].tobytes()))
    arrays.pop("__padding__", None)
    container.seal(arrays | {"manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}).write(folder / "new")
    return (folder / "new").read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["entries"][0].update(arena_bytes=1 << 60),
        lambda m: m["entries"][0]["outputs"][0].update(shape=[1 << 30] * 3),
        lambda m: m["entries"][0]["bindings"][0].update(nbytes=1 << 20),
        lambda m: m["entries"][0]["steps"][WIDEST][0][1].append([0, 1 << 30]),
        lambda m: m["views"]["2.bias"].update(strides=[1000]),
        lambda m: m.update(constants=1 << 40),
    ],
)
def test_absurd_sizes_are_refused(folder, change):
    refusal(folder, resealed(folder, change))


JSON = st.sampled_from(
    [None, True, -1, 0, 1, 7, 1 << 39, 1 << 70, 0.5, "", "x", "tensor", "value", "dict", [], {}, [[]]]
)


@given(st.data())
@settings(max_examples=300)
def test_any_manifest_is_refused_or_can_be_described(folder, data):
    def change(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 9)) < 8:
            change(node[key])
        elif data.draw(st.booleans()):
            node[key] = data.draw(JSON)
        else:
            del node[key]

    resealed(folder, change)
    try:
        program = gk.aot.load(folder / "new")
    except gk.aot.ArtifactError as error:
        assert str(error).startswith("cannot load") and "\n" not in str(error).strip()
    else:
        assert program.entries and repr(program) and isinstance(program.state_dict(), dict)
        assert main(["inspect", str(folder / "new")]) == 0


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "model.gk").write_bytes(b"old")
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        gk.aot.load(VERSION_1).save(tmp_path / "model.gk")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
