"""Files: external data, functions, damage, and what is not supported."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from comparing import assert_same
from onnx_models import by_onnxruntime, loaded, normal, parsed

import gradkiln as gk
from gradkiln.onnx import ModelError, UnsupportedError, backend


def layer():
    nodes = "h = Gemm<transB=1>(x, w) c = Constant<value = float[2] {1, 2}>() y = Mul(h, c)"
    return parsed(f"g (float[1,3] x) => (float[1,2] y) {{ {nodes} }}", 17, {"w": normal(2, 3)})


def test_everything_unsupported_is_listed_at_once():
    text = """g (float[2,2] x, uint32[1] u, map(int64, float) s) => (float y) {
        [one] a = Det(x) [two] b = Det(x) [three] c = acme.Warp(x) [four] d = Cast<to=8>(x) [five] e = Relu<slope=1>(x)
        [six] f = Resize<mode="area">(x) [seven] h = Frobnicate(u)
        y = If(x) <then_branch = t () => (i) { [eight] i = MaxRoiPool(x) },
                   else_branch = e () => (j) { j = Neg(x) }> }"""
    with pytest.raises(UnsupportedError) as caught:
        loaded(parsed(text, 17, {"z": np.complex64([1])}))
    assert [line.removeprefix("- ").removesuffix(";") for line in str(caught.value).splitlines()[1:]] == [
        "element type uint32, for input 'u' of node 'seven'",
        "a value of map type, for input 's'",
        "element type complex64, for initializer 'z'",
        "operator Det, for node 'one', node 'two'",
        "operator acme.Warp, for node 'three'",
        "element type string, for node 'four'",
        "attribute slope of Relu, for node 'five'",
        "attribute mode='area' of Resize, for node 'six'",
        "operator Frobnicate, for node 'seven'",
        "operator MaxRoiPool, for node 'eight'",
    ]


def test_an_opset_is_refused_only_where_it_changes_a_meaning():
    text = "g (float[2] x) => (float[2] y) { y = %s(x) }"
    assert loaded(parsed(text % "Relu", 7))(gk.ones(2)).tolist() == [1, 1]
    for op, opset, message in (("Clip", 6, "before opset 7"), ("Gelu", 13, "in opset 13"), ("Relu", 999, "opset 999")):
        with pytest.raises(UnsupportedError, match=message):
            loaded(parsed(text % op, opset))


def test_local_functions_are_inlined():
    function = (
        '<domain: "acme", opset_import: ["" : 17]> Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }'
    )
    model = parsed("g (float[3] x) => (float[3] y) { y = acme.Leak<slope=0.25>(x) }\n" + function)
    assert loaded(model)(gk.tensor([-4.0, 0, 4])).tolist() == [-1, 0, 4]


def test_external_data_is_read_beside_the_model_or_named():
    (folder := Path("my models é")).mkdir()
    onnx.save(layer(), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert_same([gk.onnx.load(folder / "m.onnx")(normal(1, 3))], by_onnxruntime(layer(), normal(1, 3)))
    with pytest.raises(ModelError, match=r"lacks its external data in 'm\.data'"):
        backend.prepare(onnx.load(folder / "m.onnx", load_external_data=False))
    for damage in (lambda data: data.write_bytes(data.read_bytes()[:-4]), Path.unlink):
        damage(folder / "m.data")
        with pytest.raises(
            ModelError, match=r"external data of the initializer 'w' of my models é.m\.onnx from 'm\.data'"
        ):
            gk.onnx.load(folder / "m.onnx")


def test_a_model_and_its_data_may_be_links_into_one_folder():
    for folder in ("blobs", "snapshot", "elsewhere"):
        Path(folder).mkdir()
    onnx.save(layer(), "blobs/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name, blob in (("m.onnx", "1"), ("m.data", "2")):
        Path("blobs", name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    assert_same([gk.onnx.load("snapshot/m.onnx")(normal(1, 3))], by_onnxruntime(layer(), normal(1, 3)))
    Path("blobs/2").rename("elsewhere/2")
    Path("blobs/2").symlink_to("../elsewhere/2")
    with pytest.raises(ModelError, match="external data"):
        gk.onnx.load("snapshot/m.onnx")


def test_a_folder_whose_name_is_not_utf8_serves_all_but_external_data():
    Path("plain").mkdir()
    onnx.save(layer(), "plain/whole.onnx")
    onnx.save(layer(), "plain/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    folder = Path("plain").rename(os.fsdecode(b"caf\xe9"))
    assert_same(gk.onnx.load(folder / "whole.onnx").w, normal(2, 3))
    with pytest.raises(ModelError, match="not UTF-8; rename it"):
        gk.onnx.load(folder / "m.onnx")


def test_external_data_must_lie_in_the_models_folder():
    Path("inner").mkdir()
    onnx.save(layer(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    model = onnx.load("m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="external data"):
        gk.onnx.load("inner/m.onnx")


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", layer().SerializeToString()[:90]]
)
def test_what_is_no_model_is_called_so(content):
    Path("m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"m\.onnx .*is damaged, or is no ONNX model"):
        gk.onnx.load("m.onnx")


def test_a_value_that_nothing_makes_is_named():
    with pytest.raises(ModelError, match="ghost"):
        loaded(parsed("g (float[2] x) => (float[2] y) { y = Add(x, ghost) }"))


def test_a_changed_byte_gives_a_model_or_a_model_error():
    whole, rng, refused = layer().SerializeToString(), random.Random(0), 0
    for place in range(len(whole)):
        Path("m.onnx").write_bytes(whole[:place] + rng.randbytes(1) + whole[place + 1 :])
        try:
            gk.onnx.load("m.onnx")
        except ModelError:
            refused += 1
    assert len(whole) / 2 < refused < len(whole)
