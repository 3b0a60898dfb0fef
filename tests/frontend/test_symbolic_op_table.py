"""Every op of the table with symbolic sizes: traced once, and compared with eager mode at many sizes."""

import os

import pytest
from comparing import assert_same, outcome, tensors_in
from hardening import hardened, size_reports
from op_table import CASES, RETRACED
from samples import Variant, sample

import gradkiln as gk

# The first is traced. The others have vector tails, whole vectors, and each letter at 1 and at 0.
SIZES = [(3, 37, 5), (19, 131, 17), (16, 32, 5), (1, 1, 1), (2, 1, 5), (1, 7, 5), (0, 4, 5), (2, 0, 5), (4, 3, 0)]
SWEEP = bool(os.environ.get("GRADKILN_TEST_SWEEP"))


def with_gradients(case):
    def function(*tensors):
        results = tensors_in(case.function(gk, *tensors))
        leaves, roots = ([t for t in group if t.requires_grad] for group in (tensors, results))
        seeds = [(gk.arange(root.numel()) * 0.37).frac().view(root.shape) - 0.25 for root in roots]
        grads = gk.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()
        # As copies, since whether a result shares an argument's memory may depend on the sizes.
        return [t.detach().clone() for t in results], grads

    return function


def arguments(case, sizes, layout, dtype):
    """Return tensors in which the axes that the case names by letters are symbolic."""
    inputs = sample(case, Variant(dict(zip("abc", sizes, strict=True)), layout), dtype)
    tensors = inputs.tensors(gk, requires_grad=case.differentiable)
    for tensor, spec in zip(tensors, case.args, strict=True):
        for axis, name in enumerate(spec.partition(":")[0].split()):
            if name.isalpha():
                gk.mark_dynamic(tensor, axis)
    return tensors


def traces_over(case, all_sizes, layout="dense", dtype=None):
    """Compare at each of the sizes, errors included, and return the traces that it took."""
    function = with_gradients(case)
    compiled = gk.compile(function)
    with hardened():
        for sizes in all_sizes:
            got, want = (
                outcome(f, *arguments(case, sizes, layout, dtype or case.dtypes[0])) for f in (compiled, function)
            )
            assert_same(got, want, where=f"at {sizes}")
            if case.exact and not isinstance(want, type):
                assert_same(got[0], want[0], exact=True, signs=case.signs, where=f"at {sizes}")
    traces = size_reports(compiled)
    assert not (failures := [trace.failure for trace in traces if trace.failure]), failures
    return traces


@pytest.mark.filterwarnings("ignore::gradkiln.RetraceWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.table
def test_one_trace_serves_all_sizes(case):
    traces = traces_over(case, SIZES)
    assert traces[0].symbols
    assert (len(traces) > 1) == (case.name in RETRACED), [[fact for fact, _ in trace.facts] for trace in traces]
    if SWEEP:
        traces_over(case, SIZES[3:] + SIZES[:3])
        traces_over(case, SIZES[::-1], dtype=case.dtypes[-1])
        traces_over(case, SIZES, "transposed")
        traces_over(case, SIZES, "gaps")


def test_each_reason_for_retracing_belongs_to_a_case():
    assert RETRACED.keys() <= {case.name for case in CASES}
