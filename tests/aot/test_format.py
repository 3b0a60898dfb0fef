"""Artifacts of released versions open, and damaged ones are refused before any code is loaded."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from exporting import WIDEST, resealed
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
# `rows = cat([past, new]); return linear(rows, arange(6) / 6).softmax(0), rows[index]`, for x86-64-v2 and aarch64.
# `new` has an even number of rows from 2 to 16, and line 10 of model.py asserts that there are at most 20 in all.
VERSION_2 = VERSION_1.with_name("format-2.gk")
# `cache[index] += step; return cache.sum()`, for the same targets. `cache` is 20,000 zeros, and `step` is 0.5.
VERSION_3 = VERSION_1.with_name("format-3.gk")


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


@pytest.mark.parametrize("rebuilt", [False, True])
def test_version_2_opens_and_takes_its_sizes(tmp_path, rebuilt):
    assert not rebuilt or main(["compile", str(VERSION_2), "--target", WIDEST, "-o", str(tmp_path / "new.gk")]) == 0
    program = gk.aot.load(tmp_path / "new.gk" if rebuilt else VERSION_2)
    for past, new in ((0, 2), (4, 16), (17, 2)):
        rows = gk.randn(past + new, 3)
        weights, last = program(rows[:past], rows[past:], -1)
        assert weights.allclose(F.linear(rows, gk.arange(6).view(2, 3) / 6).softmax(0), atol=1e-6)
        assert gk.equal(last, rows[-1])
    with pytest.raises(ValueError, match=r"model\.py:10 needs 2\*pairs\+past <= 20"):
        program(rows[1:], rows[:4], 0)
    with pytest.raises(IndexError, match=r"index 19 .* size 19"):
        program(rows[2:], rows[:2], 19)


def test_version_3_opens_with_its_zeros(tmp_path):
    program = gk.aot.load(VERSION_3)
    assert [program(np.int64([index])).item() for index in (19999, 0)] == [0.5, 1]
    program.save(tmp_path / "used.gk")
    assert gk.aot.load(tmp_path / "used.gk")(np.int64([7])).item() == 1.5
    for number, version in ((-0.0, 2), (0.0, 3)):
        program.load_state_dict({"cache": gk.full((20000,), number)}, strict=False)
        program.save(path := tmp_path / "emptied.gk")
        assert container.version_of(path) == version and (path.stat().st_size < 80000) == (version == 3)


@pytest.mark.parametrize(
    "change", [{"shape": [3]}, {"shape": [0]}, {"shape": [1 << 30] * 3}, {"dtype": "u8"}, {"dtype": ""}]
)
def test_zeros_that_do_not_fit_are_refused(folder, change):
    refusal(folder, resealed(folder, lambda manifest: manifest["zeros"]["cache"].update(change), VERSION_3))


def test_only_artifacts_have_a_new_version(tmp_path):
    program = gk.aot.load(VERSION_1)
    program.save(tmp_path / "model.gk"), program.save_state(tmp_path / "state")
    assert [container.version_of(tmp_path / name) for name in ("model.gk", "state")] == [2, 1]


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
    assert "version 4, but this gradkiln reads up to 3" in refusal(folder, WHOLE.replace(b'format":"1', b'format":"4'))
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
    refusal(folder, resealed(folder, change, VERSION_1))


def sizes_of(entry):
    """Return the names, the instructions and the messages of one size program."""
    return entry["sizes"]["aarch64"]


@pytest.mark.parametrize(
    "change",
    [
        lambda e: sizes_of(e)[1].insert(0, [0, -3, 1, 0]),
        lambda e: sizes_of(e)[1].append([0, 1, -(1 << 70), 0]),
        lambda e: sizes_of(e)[1].append([0, 1 << 62, 1, 0]),
        lambda e: sizes_of(e)[1].append([99, 1, 1, 0]),
        lambda e: sizes_of(e)[1].append([0, 1, 1, -1]),
        lambda e: sizes_of(e)[1].clear(),
        lambda e: sizes_of(e)[2].pop(),
        lambda e: sizes_of(e)[0].append("more"),
        lambda e: e["sizes"].pop("aarch64"),
        lambda e: e["work"].update(aarch64=-9999),
        lambda e: e.update(arena_bytes=-9999),
        lambda e: e["steps"]["aarch64"][0][1].append([0, -9999]),
        lambda e: e["steps"]["aarch64"][0].__setitem__(2, -9999),
        lambda e: next(step[4] for step in e["steps"]["aarch64"] if step[4]).__setitem__(3, -9999),
        lambda e: e["symbols"][0].update(axis=1),
        lambda e: e["symbols"][0].update(input=7),
        lambda e: e["inputs"][0]["axes"][0].update(step=0),
        lambda e: e["inputs"][2].update(is_number=True),
        lambda e: e["outputs"][0]["axes"][0].update(size=-9999),
        lambda e: e["outputs"][0]["axes"][0].update(number=2),
    ],
)
def test_a_size_program_is_not_trusted(folder, change):
    refusal(folder, resealed(folder, lambda manifest: change(manifest["entries"][0]), VERSION_2))


@pytest.mark.parametrize("change", [lambda e: e["bindings"].pop(0), lambda e: e["outputs"][0].pop("axes")])
def test_a_rebuild_needs_ir_that_varies_as_the_manifest_says(folder, change, capsys):
    def without_code(manifest):
        change(entry := manifest["entries"][0])
        entry["steps"] = {target: [] for target in entry["steps"]}

    resealed(folder, without_code, VERSION_2)
    assert main(["compile", str(folder / "new"), "-o", str(folder / "other.gk")]) != 0
    assert "does not fit its manifest" in capsys.readouterr().err


JSON = st.sampled_from(
    [None, True, -1, 0, 1, 7, 1 << 39, 1 << 70, 0.5, "", "x", "tensor", "value", "dict", [], {}, [[]]]
)


@given(st.data(), st.sampled_from([VERSION_1, VERSION_2, VERSION_3]))
@settings(max_examples=300)
def test_any_manifest_is_refused_or_can_be_described(folder, data, source):
    def change(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 9)) < 8:
            change(node[key])
        elif data.draw(st.booleans()):
            node[key] = data.draw(JSON)
        else:
            del node[key]

    resealed(folder, change, source)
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
