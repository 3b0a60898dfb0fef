"""A seeded share of PyTorch's own samples, by both routes. `GRADKILN_TEST_SWEEP=all` runs and counts all."""

import os
import random

import pytest

torch = pytest.importorskip("torch")
import opinfo_routes  # noqa: E402

# How many entries of each dtype an everyday run takes.
SHARES = {torch.float32: 24, torch.float64: 3, torch.bfloat16: 3, torch.float16: 3, torch.int64: 4, torch.bool: 3}
# Those among them that need what gradkiln lacks, or that PyTorch does not capture.
NOT_WHOLE = set()


def _names(dtype):
    return list(map(opinfo_routes.name_of, opinfo_routes.infos(dtype)))


def _share(route, dtype):
    return sorted(random.Random(f"{route} {dtype}").sample(_names(dtype), SHARES[dtype]))


CASES = [(route, dtype, name) for route in opinfo_routes.ROUTES for dtype in SHARES for name in _share(route, dtype)]
# These have been wrong.
CASES += [
    ("backend", torch.bfloat16, "nn.functional.batch_norm"),
    ("backend", torch.float32, "empty_strided"),
    ("from_torch", torch.float32, "native_layer_norm"),
]


@pytest.mark.parametrize(("route", "dtype", "name"), CASES, ids=str)
def test_no_sample_is_wrong(route, dtype, name):
    outcome = opinfo_routes.check(name, route, dtype, most=3)
    assert not outcome.notes.get(opinfo_routes.WRONG)
    assert outcome.verdict == opinfo_routes.WHOLE or name in NOT_WHOLE, outcome.notes


@pytest.mark.skipif(os.environ.get("GRADKILN_TEST_SWEEP") != "all", reason="needs GRADKILN_TEST_SWEEP=all")
@pytest.mark.parametrize("dtype", SHARES, ids=str)
@pytest.mark.parametrize("route", opinfo_routes.ROUTES)
def test_no_sample_of_any_entry_is_wrong(route, dtype):
    outcomes = opinfo_routes.sweep(_names(dtype), route, dtype)
    assert not [name for name, outcome in outcomes.items() if outcome.verdict == opinfo_routes.WRONG]
