"""The operators that ONNX Runtime's optimisers and model builder write, against ONNX Runtime."""

import itertools
import random

import numpy as np
import pytest
from comparing import assert_same
from onnx import helper
from onnx_models import assert_serves_all, by_onnxruntime, loaded, normal, one_node, parsed

import gradkiln as gk
from gradkiln._capture.entry import capture_call


def fed_node(op, inputs, outputs, **attributes):
    """Return a model that is given all its inputs, and those. `outputs` has a 0 for each that is left out."""
    model = one_node(f"com.microsoft.{op}", inputs, 17, len(outputs), **attributes)
    graph = model.graph
    graph.input.extend(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer)
    del graph.initializer[:], graph.output[:]
    graph.node[0].output[:] = [
        name if is_wanted else "" for name, is_wanted in zip(graph.node[0].output, outputs, strict=True)
    ]
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in graph.node[0].output if name)
    return model, [np.asarray(x) for x in inputs if x is not None]


def results_of(op, inputs, outputs=(1,), **attributes):
    model, given = fed_node(op, inputs, outputs, **attributes)
    results = loaded(model)(*given)
    return [x.numpy() for x in (results if sum(outputs) > 1 else [results])], by_onnxruntime(model, *given)


def check(op, inputs, outputs=(1,), **attributes):
    where = f"{op} {attributes} {[getattr(x, 'shape', x) for x in inputs]}"
    assert_same(*results_of(op, inputs, outputs, **attributes), where=where)


def sampled(count, *options):
    return random.Random(0).sample(list(itertools.product(*options)), count)


X, W, V = normal(2, 3, 8), normal(8), normal(9)[1:]


def test_norms():
    for skip, bias in itertools.product((normal(2, 4, 8)[:, 1:], normal(1, 3, 8), normal(3, 8)), (None, V * 2)):
        check("SkipLayerNormalization", [X, skip, W, V, bias], (1, 0, 0, 1), epsilon=1e-3)
        check("SkipSimplifiedLayerNormalization", [X, skip, W, bias], (1, 0, 0, 1))
    check("SkipLayerNormalization", [X, X * X, W], (1, 1, 1))
    check("SkipSimplifiedLayerNormalization", [X, X * X, W], (1, 0, 1))
    ids, mask = np.int32([[3, 1, 4], [0, 2, 2]]), np.int32([[1, 1, 1], [1, 0, 0]])
    tables = normal(5, 8), normal(6, 8)
    check("EmbedLayerNormalization", [ids, ids % 2, *tables, normal(2, 8), W, V, mask], (1, 1, 1))
    check("EmbedLayerNormalization", [ids, None, *tables, None, W, V, None, ids[:1] + 1], (1, 1))
    check("EmbedLayerNormalization", [ids, None, *tables, normal(2, 8), W, V], (1, 1))


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_that_are_written_into_the_standard_domain(op):
    model = one_node(op, [X, normal(3, 8)], 11, 2, axis=1)
    assert_same(loaded(model)(X), by_onnxruntime(model, X))


def test_activations_and_products():
    check("Gelu", [X])
    check("BiasGelu", [X, W])
    check("FastGelu", [X, W])
    check("FastGelu", [X])
    check("QuickGelu", [X], alpha=1.0)
    for a, b, batch_a, batch_b in sampled(10, *[(0, 1)] * 4):
        left, right = (normal(2, *shape[:: 1 - 2 * flag]) for shape, flag in (((3, 4), a), ((4, 5), b)))
        left, right = (x.swapaxes(0, 1) if flag else x for x, flag in ((left, batch_a), (right, batch_b)))
        check("FusedMatMul", [left, right], alpha=0.5, transA=a, transB=b, transBatchA=batch_a, transBatchB=batch_b)
    check("FusedMatMul", [W, normal(8, 2)], transA=1)
    check("FusedGemm", [X[0], normal(4, 8), normal(4)], transB=1, activation="LeakyRelu", activation_alpha=0.3)
    check("FusedGemm", [X[0], normal(8, 4)], activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.1)
    image, filters = normal(1, 2, 4, 4), normal(3, 2, 3, 3)
    check("FusedConv", [image, filters, normal(3), normal(1, 3, 2, 2)], activation="Relu")
    for activation in ("Clip", "HardSigmoid"):
        check("FusedConv", [image, filters], activation=activation, activation_params=[0.25, 0.75], pads=[1] * 4)


def test_products_of_codes():
    # Within 7 bits, ONNX Runtime's sums are exact on every processor.
    x, weight = (X * 30 + 100).astype(np.uint8), (normal(8, 24) * 15).astype(np.int8)
    for scale, zero in ((np.float32(0.02), None), (abs(normal(24)) / 50, np.arange(24, dtype=np.int8) % 3)):
        check("DynamicQuantizeMatMul", [X, weight, scale, zero, normal(24)])
        check("MatMulIntegerToFloat", [x, weight, np.float32(0.01), scale, np.uint8(99), zero, normal(24)])
        inputs = [x, weight, normal(24), np.float32(0.01), scale, np.int32([3, 2]), np.uint8(99), zero]
        check("QAttention", inputs, num_heads=2)


def test_operators_that_only_a_gpu_build_has_follow_their_formulas():
    def ours(op, *inputs):
        model, given = fed_node(op, list(inputs), (1,))
        return loaded(model)(*given)

    assert_same(ours("BiasAdd", X, W, X * X), X + W + X * X)
    assert_same(ours("BiasSplitGelu", X, W), (X + W)[..., :4] * results_of("Gelu", [(X + W)[..., 4:]])[1][0])
    assert_same(ours("GemmFastGelu", X, normal(8, 8), W), results_of("FastGelu", [X @ normal(8, 8), W])[1][0])
    packed = normal(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, part].reshape(2, 3, 8) for part in range(3))
    for inputs in ([packed], [q, packed[:, :, :, 1:]]):
        model, given = fed_node("MultiHeadAttention", inputs, (1,), num_heads=2)
        assert_same([loaded(model)(*given)], results_of("MultiHeadAttention", [q, k, v], num_heads=2)[1])


def masks(queries, keys):
    """Each form of a mask for two samples. The last hides every key of a sample."""
    some = (normal(2, queries, keys) > -0.5).astype(np.int32)
    some[..., 0] = 1
    return None, np.int32([keys, 1]), some[:, 0], some, some[:, 0] * np.int32([[1], [0]])


def test_attention():
    for form, is_causal, cached, has_bias, queries in sampled(40, range(5), (0, 1), (0, 2), (0, 1), (1, 3)):
        keys = cached + queries
        mask = (*masks(queries, keys)[:4], np.int32([keys, keys, 0, min(cached, 1)]))[form]
        past = normal(2, 2, 2, cached, 4) if cached else None
        bias = normal(1, 2, queries, keys) if has_bias and not cached else None
        inputs = [X[:, :queries], normal(8, 24) / 3, normal(24), mask, past, bias]
        check(
            "Attention", inputs, (1, 1), num_heads=2, unidirectional=is_causal, mask_filter_value=-3.0 - 1e4 * has_bias
        )
    check("Attention", [X, normal(8, 14), normal(14)], num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.1)


def test_multi_head_attention():
    for form, is_causal, cached, has_bias, new in sampled(40, range(4), (0, 1), (0, 2), (0, 1), (3, 5)):
        keys, past = cached + new, [normal(2, 2, cached, 4), normal(2, 2, cached, 4) + 1] if cached else []
        inputs = [X, normal(2, new, 8) * 2, normal(2, new, 8) - 1, normal(24) if has_bias else None]
        inputs += [masks(3, keys)[form], normal(2, 1, 3, keys) if has_bias else None, *past]
        check("MultiHeadAttention", inputs, (1, 1, 1), num_heads=2, unidirectional=is_causal * (new == 3))
    check("MultiHeadAttention", [X[:, :1], X, X + 1], num_heads=2, unidirectional=1)
    with pytest.raises(gk.onnx.UnsupportedError, match="runtimes disagree"):
        check("MultiHeadAttention", [X[:, :2], X, X], num_heads=2, unidirectional=1)
    check("MultiHeadAttention", [X, normal(2, 2, 5, 4), normal(2, 2, 5, 4) + 1, normal(24)], num_heads=2, scale=0.3)


def test_a_sample_that_is_all_padding(jit):
    inputs = [X, X * 2, X - 1, None, masks(3, 3)[4]]
    model, given = fed_node("MultiHeadAttention", inputs, (1,), num_heads=2, mask_filter_value=-3.4028235e38)
    assert_same([jit(loaded(model))(*map(gk.tensor, given))], by_onnxruntime(model, *given))


def test_rotary_embedding():
    places = np.int64([2]), np.int64([[0, 1, 2], [5, 3, 3]])
    for x, positions, interleaved, pairs in itertools.product((X, normal(2, 2, 3, 4)), places, (0, 1), (1, 2)):
        part = {"num_heads": 2, "rotary_embedding_dim": 2} if pairs == 1 else {}
        check(
            "RotaryEmbedding", [x, positions, normal(6, pairs), normal(7, pairs)[1:]], interleaved=interleaved, **part
        )


def test_inputs_that_do_not_fit_together_are_refused():
    ids = np.int32([[1, 0]])
    for op, inputs, attributes, problem in [
        ("RotaryEmbedding", [X, np.int64([2]), *[normal(6, 2)] * 2], {"rotary_embedding_dim": 2}, "half that width"),
        ("MultiHeadAttention", [X, X, X, None, None, normal(1, 2, 3, 1)], {}, "does not fit 3 keys"),
        ("MultiHeadAttention", [X, X, X, None, None, None, normal(2, 2, 2, 4)], {}, "given together"),
        ("EmbedLayerNormalization", [ids, ids, X[0], X[1], None, W, V], None, "needs segment_embedding"),
    ]:
        model, given = fed_node(op, inputs, (1,), **({} if attributes is None else {"num_heads": 2, **attributes}))
        with pytest.raises((RuntimeError, gk.onnx.UnsupportedError), match=problem):
            loaded(model)(*given)


def grouped(new, cached, totals, is_packed=False):
    """Return the inputs of 4 heads of queries that share 2, for samples that will have had `totals` tokens."""
    batch = len(totals)
    qkv = normal(batch, new, 128) / 2
    inputs = [qkv, None, None] if is_packed else np.split(qkv, [64, 96], 2)
    inputs += [None] * 2 if cached is None else [normal(batch, 2, cached, 16), normal(batch, 2, cached, 16)[::-1] + 1]
    return [*inputs, np.int32(totals) - 1, np.int32(max(totals))]


# A prompt, one that is padded, the next tokens, a second prompt, and a buffer with room to spare.
STEPS = [(3, None, [3, 3]), (3, 0, [3, 2]), (1, 4, [5, 3]), (3, 2, [5]), (1, 8, [3, 6]), (3, 8, [3, 3])]


def test_group_query_attention():
    tables = [normal(12, 8), normal(13, 8)[1:]]
    variants = [
        ([], {"scale": 0.5}),
        ([], {"local_window_size": 2}),
        ([], {"softcap": 1.5, "smooth_softmax": 1}),
        ([None] * 4 + [normal(4)], {}),
        (tables, {"do_rotary": 1}),
        (tables, {"do_rotary": 1, "rotary_interleaved": 1}),
    ]
    for number, (new, cached, totals) in enumerate(STEPS):
        positions = np.arange(len(totals) * new).reshape(-1, new) * 2 + 1
        more = [([*tables, positions], {"do_rotary": 1}), ([None] * 3 + [normal(1, 4, new, max(totals))], {})]
        for place, (rest, attributes) in enumerate(variants + more):
            inputs = grouped(new, cached, totals, is_packed=(number + place) % 2) + rest
            ours, theirs = results_of(
                "GroupQueryAttention", inputs, (1, 1, 1), num_heads=4, kv_num_heads=2, **attributes
            )
            # What lies beyond a sample's last token is not defined.
            for sample, total in enumerate(totals):
                defined = [[x[sample, ..., :total, :] for x in results] for results in (ours, theirs)]
                assert_same(*defined, where=f"{new, cached, totals} {attributes} {len(rest)}")


def test_lengths_beyond_the_cache_are_refused(jit):
    model, given = fed_node("GroupQueryAttention", grouped(1, 2, [6]), (1, 1, 1), num_heads=4, kv_num_heads=2)
    with pytest.raises(RuntimeError, match="seqlens_k does not fit"):
        jit(loaded(model))(*given)


def test_a_layer_of_the_model_builder_serves_every_length_with_fused_attention():
    text = """g (float[b,s,128] x, int64[b,t] mask, float[b,2,p,16] k, float[b,2,p,16] v) => (y, k2, v2) {
        sums = ReduceSum<keepdims=0>(mask, ones) last = Sub(sums, ones) lengths = Cast<to=6>(last)
        shape = Shape(mask) t = Gather(shape, one) total = Cast<to=6>(t) n = SimplifiedLayerNormalization(x, w)
        a, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            n, "", "", k, v, lengths, total, cos, sin)
        h = MatMul(a, out) y = com.microsoft.SkipSimplifiedLayerNormalization(h, x, w) }"""
    weights = {"ones": [1], "one": 1, "w": normal(128) / 2, "out": normal(64, 128)}
    model = parsed(text, 17, weights | {"cos": normal(40, 8), "sin": normal(41, 8)[1:]})
    calls = [
        [normal(1, new, 128), np.ones((1, old + new), np.int64), normal(1, 2, old, 16), normal(1, 2, old, 16) + 1]
        for new, old in ((3, 5), (9, 0), (1, 9))
    ]
    assert_serves_all(model, *calls)
    assert "attention" in {node.op.name for node in capture_call(loaded(model), tuple(calls[0])).graph.nodes}
