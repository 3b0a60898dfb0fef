"""Every op of the table: compiled against eager, gradients against finite differences, and all against PyTorch."""

import dataclasses
import functools

import numpy as np
import pytest
from comparing import assert_same, outcome, tensors_in
from op_table import CASES
from samples import SMALL, VARIANTS, Sample, sample, samples

import gradkiln as gk
from gradkiln._capture.entry import capture_call
from gradkiln.ir.ops import OPS
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.passes.pipeline import run_passes
from gradkiln.runtime.targets import runnable_targets


def results_of(case, tensors):
    return tensors_in(case.function(gk, *tensors))


def is_differentiable(case):
    if not case.differentiable or "float64" not in case.dtypes:
        return False
    return any(t.is_floating_point() for t in results_of(case, sample(case, SMALL, "float64").tensors(gk)))


DIFFERENTIABLE = list(filter(is_differentiable, CASES))
# The host's own code, and AVX2 where that can run.
TARGETS = ["", *({"x86-64-v3"} & set(runnable_targets()))]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def weighted_sum(T, results, counts=lambda t: t.requires_grad):
    """Return a scalar that depends on each element of the tensors that count in its own way, or None."""
    terms = [
        (t * T.tensor(np.cos(np.arange(t.numel()) + place).reshape(t.shape)).to(t.dtype)).sum()
        for place, t in enumerate(tensors_in(results))
        if counts(t)
    ]
    return sum(terms) if terms else None


def gradients(T, case, tensors, create_graph=False):
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    total = weighted_sum(T, case.function(T, *tensors))
    if total is None:
        return []
    return list(T.autograd.grad(total, leaves, create_graph=create_graph, materialize_grads=True))


def check_compiled(function, inputs, make, **options):
    """Compile all the inputs that work eagerly as one program. The others must fail in the same way."""
    expected = [outcome(function, make(item)) for item in inputs]
    working = [(item, result) for item, result in zip(inputs, expected, strict=True) if not isinstance(result, type)]
    assert working
    together = gk.compile(lambda groups: [function(group) for group in groups])
    assert_same(together([make(item) for item, _ in working]), [result for _, result in working], **options)
    for item, error in zip(inputs, expected, strict=True):
        if isinstance(error, type):
            assert outcome(gk.compile(function), make(item)) is error


@each(CASES)
@pytest.mark.parametrize("target", TARGETS, ids=lambda name: name or "host")
@pytest.mark.table
def test_compiled_equals_eager(case, target, monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", target)
    check_compiled(
        lambda ts: case.function(gk, *ts),
        samples(case),
        lambda s: s.tensors(gk),
        exact=case.exact,
        signs=case.exact and case.signs,
    )


@each(DIFFERENTIABLE)
@pytest.mark.parametrize("target", TARGETS, ids=lambda name: name or "host")
@pytest.mark.table
def test_compiled_gradients_equal_eager(case, target, monkeypatch):
    monkeypatch.setenv("GRADKILN_TARGET", target)
    inputs = [sample(case, variant, "float32") for variant in VARIANTS]
    check_compiled(lambda ts: gradients(gk, case, ts), inputs, lambda s: s.tensors(gk, requires_grad=True))


def check_derivative(function, inputs, may_be_undefined=False):
    """Compare the gradient of `weighted_sum` of a function with central differences, along random directions.

    A result without history claims a derivative of zero, and is held to it.
    """

    def total(arrays):
        tensors = inputs._replace(arrays=arrays).tensors(gk, requires_grad=True)
        return weighted_sum(gk, function(tensors), lambda t: t.is_floating_point()), tensors

    (value, tensors), rng = total(inputs.arrays), np.random.default_rng(0)
    if value.requires_grad:
        value.backward()
    if not np.isfinite(value.item()):
        assert may_be_undefined
        return
    for place, tensor in enumerate(tensors):
        for _ in range(3 if tensor.requires_grad else 0):
            direction, slope = rng.uniform(-1, 1, tensor.shape), 0
            for step in (1e-7, -1e-7):
                moved = [array + step * direction if n == place else array for n, array in enumerate(inputs.arrays)]
                slope += total(list(map(np.asarray, moved)))[0].item() / (2 * step)
            along = 0 if tensor.grad is None else (tensor.gradient() * direction).sum()
            np.testing.assert_allclose(along, slope, 1e-5, 1e-6 * max(abs(value.item()), 1), equal_nan=False)


@each(DIFFERENTIABLE)
def test_gradients_equal_finite_differences(case):
    function = functools.partial(results_of, case)
    # Not the largest variant, among whose elements some would lie within a step of a kink.
    for variant in (SMALL, VARIANTS[0], *VARIANTS[2:]):
        # Of one element or none, the op itself may raise or give NaN. Its gradient has no such excuse.
        inputs, is_degenerate = sample(case, variant, "float64"), min(variant.sizes.values()) <= 1
        if not (is_degenerate and isinstance(outcome(function, inputs.tensors(gk)), type)):
            check_derivative(function, inputs, may_be_undefined=is_degenerate)


@each(DIFFERENTIABLE)
def test_second_derivatives_equal_finite_differences(case):
    # Squaring makes the gradient that arrives depend on the input, so that even a linear op's rule is differentiated.
    squared = dataclasses.replace(case, function=lambda T, *ts: [t * t for t in tensors_in(case.function(T, *ts))])
    for form in case, squared:
        check_derivative(functools.partial(gradients, gk, form, create_graph=True), sample(case, SMALL, "float64"))


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda ts: ts[0].detach().exp(), AssertionError), (lambda ts: ts[0].view(7), RuntimeError)],
    ids=["no history", "raises"],
)
def test_the_check_of_derivatives_can_fail(function, error):
    with pytest.raises(error):
        check_derivative(function, Sample([np.ones(3)], "dense"))


def indexes_nothing(case, item):
    """Whether the sample has an index into an empty dimension, which PyTorch's ops each refuse in their own way."""
    has_index = any("below" in arg and array.size for arg, array in zip(case.args, item.arrays, strict=True))
    return has_index and any(not array.size for array in item.arrays)


@each([case for case in CASES if case.like_torch])
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_eager_equals_pytorch(case):
    torch = pytest.importorskip("torch")
    for item in samples(case, case.specials_like_torch):
        if "nonzero" in case.args[-1] and item.arrays[0].dtype.kind == "i":
            # Dividing the lowest integer by -1 kills PyTorch's process.
            np.maximum(item.arrays[0], np.iinfo(item.arrays[0].dtype).min + 1, out=item.arrays[0])
        if not indexes_nothing(case, item):
            ours, theirs = (outcome(case.function, T, *item.tensors(T)) for T in (gk, torch))
            assert_same(ours, theirs, where=f"{[(a.dtype.name, a.shape) for a in item.arrays]}")
    for item in (sample(case, variant, "float64") for variant in VARIANTS if case in DIFFERENTIABLE):
        if not indexes_nothing(case, item):
            assert_same(*(outcome(gradients, T, case, item.tensors(T, requires_grad=True)) for T in (gk, torch)))


def test_the_table_covers_every_op_of_the_ir_and_its_text():
    seen = set()
    for case in CASES:
        tensors = sample(case, SMALL, case.dtypes[0]).tensors(gk, requires_grad=case in DIFFERENTIABLE)
        graph = capture_call(lambda ts, case=case: (case.function(gk, *ts), gradients(gk, case, ts)), (tensors,)).graph
        for stage in (graph, run_passes(graph, "zero-init"), run_passes(graph)):
            seen |= {node.op.name for node in stage.nodes}
            assert format_graph(parse_graph(text := format_graph(stage))) == text
    # A tensor's pieces are views, so `split` appears only in history and in IR text. Collectives need ranks,
    # `full_symbolic` needs symbols, and `separable_contract` a large convolution. Codes, control flow and sizes from
    # data have tests of their own, and so has `bitcast`, which only PyTorch's `view(dtype)` offers.
    unseen = {name for name in OPS.keys() - seen if not (OPS[name].is_collective or OPS[name].is_control)}
    of_codes = {"dequantize", "quantize", "fake_quantize", "decoding_contract"}
    assert unseen == {"split", "full_symbolic", "define_size", "separable_contract", "bitcast", *of_codes}
