"""A share of PyTorch's own samples, by both routes. `GRADKILN_TEST_SWEEP=all` runs and counts all."""

import os

import pytest

from gradkiln._pytorch.operators import OPERATORS
from gradkiln._pytorch.operators.record import Operator

torch = pytest.importorskip("torch")
import opinfo_routes  # noqa: E402

DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool
# Both routes take these whole. They are translations and decompositions that the tests of models do not reach.
WHOLE = {
    torch.float32: """
        addbmm as_strided cdist diagonal_scatter empty_strided fft.irfft histc index_reduce-mean kthvalue
        linalg.solve_triangular native_layer_norm nn.functional.pdist nn.functional.unfold put renorm xlogy
    """,
    torch.float64: "div-floor_rounding logit",
    torch.bfloat16: "lerp nn.functional.batch_norm",
    torch.float16: "addr nanmean",
    torch.int64: "bucketize remainder",
    torch.bool: "cummax masked_scatter",
}
CASES = [(route, dtype, name) for route in opinfo_routes.ROUTES for dtype in WHOLE for name in WHOLE[dtype].split()]


@pytest.mark.parametrize(("route", "dtype", "name"), CASES, ids=str)
def test_samples_are_whole_and_right(route, dtype, name):
    outcome = opinfo_routes.check(name, route, dtype, most=3)
    assert outcome.verdict == opinfo_routes.WHOLE, outcome.notes


@pytest.mark.parametrize(
    ("route", "verdict"), [("backend", opinfo_routes.PARTLY), ("from_torch", opinfo_routes.REFUSED)]
)
def test_a_lacking_op_is_not_counted_as_whole(route, verdict):
    assert opinfo_routes.check("linalg.det", route, torch.float32, most=1).verdict == verdict


@pytest.mark.parametrize(
    ("route", "op", "fault"),
    [
        ("backend", "tanh", lambda x: x.tanh() * 1.001),
        ("backend", "tanh_backward", lambda grad, y: grad * (1.001 - y * y)),
        ("from_torch", "tanh", lambda x: x.tanh().detach() + (x - x.detach())),
    ],
    ids=["result", "gradient", "imported gradient"],
)
def test_a_small_fault_is_found(route, op, fault, monkeypatch):
    monkeypatch.setitem(OPERATORS, op, Operator(fault, None))
    assert opinfo_routes.check("tanh", route, torch.float32).verdict == opinfo_routes.WRONG


@pytest.mark.skipif(os.environ.get("GRADKILN_TEST_SWEEP") != "all", reason="needs GRADKILN_TEST_SWEEP=all")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("route", opinfo_routes.ROUTES)
def test_no_sample_of_any_entry_is_wrong(route, dtype):
    outcomes = opinfo_routes.sweep(map(opinfo_routes.name_of, opinfo_routes.infos(dtype)), route, dtype)
    assert not [name for name, outcome in outcomes.items() if outcome.verdict == opinfo_routes.WRONG]
