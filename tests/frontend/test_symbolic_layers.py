"""Every row of the layer table with symbolic sizes: traced once, and compared with eager mode at several sizes.

Each row's training step is interpreted. A share of the rows also runs in evaluation mode, and a share natively under
every check. With GRADKILN_TEST_SWEEP=all every row does.
"""

import functools
import itertools
import os

import numpy as np
import pytest
from comparing import assert_same, outcome, plain
from hardening import hardened, interpreted, size_reports
from layer_table import AXES, ROWS, Fixed, arguments, forward_and_backward

import gradkiln as gk
from gradkiln import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")

SWEEPS = os.environ.get("GRADKILN_TEST_SWEEP") == "all"
SIZES = [
    {"n": 3, "l": 7, "h": 6, "w": 5},
    {"n": 1, "l": 1, "h": 1, "w": 1},
    {"n": 0, "l": 4, "h": 4, "w": 9},
    {"n": 2, "l": 0, "h": 0, "w": 3},
    {"n": 1, "l": 3, "h": 4, "w": 9},
    {"n": 17, "l": 19, "h": 3, "w": 18},
]


def map_arrays(function, value):
    if isinstance(value, Fixed):
        return Fixed(function(value.array))
    if isinstance(value, tuple):
        return tuple(map_arrays(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, np.ndarray) else value


def axes_of(row):
    """Return the word that names the axes of each array."""
    words = []
    map_arrays(lambda array: words.append(AXES.get(array.shape)), (row.args, row.kwargs))
    return row.axes.split(" ") if row.axes else words


def resized(row, sizes):
    """Repeat or cut the arrays, and shrink each float by a factor of its own, so that no two are alike."""
    words = iter(axes_of(row))

    def resize(array):
        for axis, letter in zip(range(array.ndim), next(words), strict=True):
            array = array if letter == "." else array.take(range(sizes[letter]), axis, mode="wrap")
        return array * np.random.default_rng(0).uniform(0.5, 1, array.shape) if array.dtype.kind == "f" else array

    return row._replace(args=map_arrays(resize, row.args), kwargs=map_arrays(resize, row.kwargs))


def tensors_among(value):
    if isinstance(value, tuple | dict):
        return itertools.chain(*map(tensors_among, value.values() if isinstance(value, dict) else value))
    return [value] if isinstance(value, gk.Tensor) else []


def set_up(row, training):
    gk.manual_seed(0)
    target = row.build(gk)
    if isinstance(target, nn.Module):
        target.train(training)
    if training:
        return target, functools.partial(forward_and_backward, gk, target)
    return target, gk.no_grad()(lambda args, kwargs, _: target(*args, **kwargs))


def observed(row, sizes, target, step):
    args, kwargs, leaves = arguments(gk, resized(row, sizes), "float32")
    for tensor, word in zip(tensors_among((args, kwargs)), axes_of(row), strict=True):
        if axes := [axis for axis, letter in enumerate(word) if letter != "."]:
            gk.mark_dynamic(tensor, axes)
    gk.manual_seed(1)
    state = dict(target.state_dict()) if isinstance(target, nn.Module) else {}
    before = {name: tensor.clone() for name, tensor in state.items()}
    result = outcome(step, args, kwargs, leaves)
    if isinstance(result, type) and state:
        # An eager call keeps what it wrote before it failed.
        target.load_state_dict(before)
    return plain([result, state])


def check(row, training):
    eager, (target, step) = set_up(row, training), set_up(row, training)
    compiled = gk.compile(step)
    for sizes in SIZES:
        want = observed(row, sizes, *eager)
        assert sizes is not SIZES[0] or not isinstance(want[0], type), "the first sizes must fit the layer"
        assert_same(observed(row, sizes, target, compiled), want, where=f"at {sizes}")
    traces = size_reports(compiled)
    assert not any(trace.failure for trace in traces), [trace.failure for trace in traces]
    assert (len(traces) > 1) == bool(row.retraces), [fact for fact, _ in traces[0].facts]


def each(share):
    return pytest.mark.parametrize("row", ROWS[:: 1 if SWEEPS else -share], ids=lambda row: row.name)


@each(1)
@pytest.mark.table
def test_one_trace_trains_at_all_sizes(row):
    with interpreted():
        check(row, training=True)


@each(13)
def test_one_trace_evaluates_at_all_sizes(row):
    with interpreted():
        check(row, training=False)


@each(29)
def test_one_program_serves_all_sizes(row):
    with hardened():
        check(row, training=True)
