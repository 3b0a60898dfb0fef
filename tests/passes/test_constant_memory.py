"""Where folded constants and new tensors lie, and how many constants a program keeps."""

import itertools

import numpy as np
from ir_text import ops
from symbolic_graphs import built

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.types import F32, TensorType
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.simplify import products, simplify
from gradkiln.passes.simplify.interning import Slabs

RNG = np.random.default_rng(0)


def chain(weights, prepare=lambda weight: weight):
    def layers(x):
        for weight in weights:
            x = x @ prepare(x.create("constant", TensorType(F32, weight.shape), value=weight)).transposed()
        return x

    return built(layers, (5, weights[0].shape[1]), dtype=F32)


def constants(graph):
    return [node.attrs["value"] for node in graph.nodes if node.op.is_constant]


def test_packed_weights_start_cache_lines_and_keep_their_values():
    graph = chain(list(RNG.standard_normal((4, 512, 512), np.float32) / 20))
    simplified, x = simplify(graph), RNG.standard_normal((5, 512), np.float32)
    assert [constant.ctypes.data % 64 for constant in constants(simplified)] == [0] * 4
    np.testing.assert_allclose(interpret(simplified, [x])[0], interpret(graph, [x])[0], atol=1e-4)


def test_large_new_tensors_start_cache_lines():
    for extra in range(4):
        array = RNG.standard_normal((130 + extra, 129), np.float32).T
        copy = gk.tensor(array)
        assert np.array_equal(copy.numpy(), array) and not np.shares_memory(copy.numpy(), array)
        assert copy.numpy().ctypes.data % 64 == gk.zeros_like(copy).numpy().ctypes.data % 64 == 0


def test_slabs_hand_out_disjoint_memory_of_any_size():
    slabs, counts = Slabs(), [5000, 3 << 20, 4097, 40 << 20, 4099, 31 << 20, 8192]
    taken = [slabs.take(count) for count in counts]
    assert [(len(memory), memory.ctypes.data % 64) for memory in taken] == [(count, 0) for count in counts]
    assert not any(np.may_share_memory(a, b) for a, b in itertools.combinations(taken, 2))


def test_only_second_copies_count_against_the_limit_on_panels(monkeypatch):
    weights = list(RNG.standard_normal((3, 128, 128), np.float32))
    monkeypatch.setattr(products, "_CONSTANT_PANEL_BYTES", 2 * weights[0].nbytes)
    assert [constant.shape[-1] for constant in constants(simplify(chain(weights)))] == [64, 64, 128]
    assert [constant.shape[-1] for constant in constants(simplify(chain(weights, lambda w: w * 2)))] == [64, 64, 64]


def test_a_resized_constant_folds_though_its_taps_are_too_many_to_keep():
    table, x = gk.randn(400, 20), gk.randn(400, 9)
    taps, weights = gk.randint(20, (1, 36)), gk.rand(9, 4)

    def embed(x):
        return x + (table.gather(1, taps.expand(400, 36)).view(400, 9, 4) * weights).sum(-1)

    compiled = gk.compile(embed, freeze=True)
    assert "gather" not in ops(run_passes(capture_call(compiled, (x,)).graph))
    np.testing.assert_allclose(compiled(x).numpy(), embed(x).numpy(), atol=1e-5)
