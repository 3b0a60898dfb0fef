"""The op table, the layer table and the cases on the device, against eager mode on the CPU."""

import functools

import pytest
from cases import aliasing, edges, errors, gradients, numerics, ranges, state
from comparing import assert_same, outcome
from layer_table import ROWS, set_up
from on_device import fetched, from_device, with_gradients
from op_table import CASES
from samples import SMALL, VARIANTS, sample, samples

import gradkiln as gk
from gradkiln._capture.entry import capture_call

FAMILIES = aliasing, edges, errors, gradients, numerics, ranges, state
PROGRAMS = [case for family in FAMILIES for name, case in vars(family).items() if name.startswith("case_")]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def check(function, chosen, jit, requires_grad=False, **options):
    def run(groups):
        return [function(*group) for group in groups]

    works = [s for s in chosen if not isinstance(outcome(function, *s.tensors(gk, requires_grad)), type)]
    expected = run([s.tensors(gk, requires_grad) for s in works])
    with gk.device("cuda"):
        groups = [s.tensors(gk, requires_grad) for s in works]
        assert works and all(tensor.is_cuda for group in groups for tensor in group)
        assert_same(from_device(jit(run)(groups)), fetched(expected), **options)


@each(CASES)
def test_compiled_ops(device, case):
    # The simulator is too slow for the large samples, which the tests of schedules stand in for.
    chosen = samples(case)
    if device == "simulator":
        small = [sample(case, SMALL, dtype) for dtype in case.dtypes]
        chosen = [*small, *chosen[3 : len(VARIANTS)], *chosen[len(VARIANTS) + len(case.dtypes) - 1 :][:1]]
    function = functools.partial(case.function, gk)
    check(function, chosen, gk.compile, exact=case.exact, signs=case.exact and case.signs)


@each([case for case in CASES if case.differentiable and "float32" in case.dtypes])
def test_gradients(device, case):
    chosen = [sample(case, variant, "float32") for variant in ([SMALL] if device == "simulator" else VARIANTS)]
    function = functools.partial(with_gradients, functools.partial(case.function, gk))
    check(function, chosen, gk.compile, requires_grad=True)


@each(CASES)
def test_eager_ops(device, case):
    check(functools.partial(case.function, gk), [sample(case, SMALL, case.dtypes[0])], lambda function: function)


@each(CASES)
def test_results_stay_on_the_device_without_a_default(device, case):
    with gk.device("cuda"):
        tensors = sample(case, SMALL, case.dtypes[0]).tensors(gk)
    trace = capture_call(lambda: case.function(gk, *tensors), ()).trace
    assert set(trace.placement).issuperset(trace.graph.outputs)


@each(ROWS)
def test_layers_keep_to_the_device_without_a_default(device, case):
    with gk.device("cuda"):
        step = set_up(gk, case, "float32")[1]
    trace = capture_call(step, ()).trace
    assert trace.graph.outputs and set(trace.placement).issuperset(trace.graph.outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("case", PROGRAMS, ids=lambda case: case.__name__.removeprefix("case_"))
def test_cases(device, case, jit):
    expected = case(gk, lambda function: function)
    with gk.device("cuda"):
        assert_same(fetched(case(gk, jit)), expected)
