"""A NumPy array that only becomes a tensor or an index is an input once it has changed."""

import numpy as np
import pytest
from comparing import assert_same

import gradkiln as gk

TABLE = gk.arange(24.0).view(6, 4)


def traces_of(compiled):
    traces = gk.debug.explain(compiled).traces
    assert not [trace.failure for trace in traces if trace.failure]
    return traces


def checked(function, arrays, dynamic=None):
    compiled = gk.compile(function, dynamic=dynamic)
    for array in arrays:
        assert_same(compiled(array), function(array))
    return len(traces_of(compiled))


def floats(*rows, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [generator.standard_normal((count, 4)).astype(dtype) for count in rows]


def indices(*counts):
    generator = np.random.default_rng(0)
    return [generator.integers(-4, 4, count) for count in counts]


def assigned(index):
    table = TABLE.clone()
    table[index] = -1.0
    return table


CONVERSIONS = {
    "tensor": lambda a: (gk.tensor(a), gk.tensor(a, dtype=gk.int32).add_(1)),
    "sharing": lambda a: (gk.as_tensor(a).sum(0), gk.from_numpy(a) * 2, gk.as_tensor(a, gk.float16)),
    "operand": lambda a: (TABLE[0] * a, a - TABLE[1], TABLE[0] > a, a <= TABLE[0], a @ TABLE.T.to(gk.tensor(a).dtype)),
}


@pytest.mark.parametrize("function", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_converted_array_has_symbolic_sizes(function):
    assert checked(function, floats(3, 5, 1, 0, 9, dtype=np.float64)) == 2


@pytest.mark.parametrize("function", [lambda i: (TABLE[i], TABLE[:, i], TABLE[i, i]), assigned])
def test_an_index_is_an_input(function):
    assert checked(function, indices(3, 5, 1, 7)) == 2


@pytest.mark.parametrize(("dynamic", "traces"), [(None, 3), (True, 1), (False, 5)])
def test_the_option_applies(dynamic, traces):
    assert checked(lambda a: gk.tensor(a) + 1, floats(3, 3, 3, 5, 6), dynamic) == traces


def test_an_index_out_of_range_raises():
    compiled = gk.compile(lambda i: TABLE[i], dynamic=True)
    compiled(np.array([1]))
    with pytest.raises(IndexError):
        compiled(np.array([6]))


def test_any_strides_and_read_only_memory_share_a_trace():
    first, second, third = floats(4, 8, 4)
    third.flags.writeable = False
    arrays = first.T, second[::2], first[::-1], third, np.broadcast_to(first[0], (4, 4))
    assert checked(lambda a: gk.tensor(a) * TABLE[0], arrays, dynamic=True) == 1


def test_other_element_types_are_as_in_eager_mode():
    (array,) = floats(3)
    function = lambda a: gk.tensor(a, dtype=gk.float32) + 1  # noqa: E731
    checked(function, [array, array.astype(">f4"), (array + 1).astype(">f4"), array.astype(np.uint32), array], True)


def test_a_buffer_among_the_state_that_is_refilled():
    (buffer,) = floats(2)
    compiled = gk.compile(lambda: gk.from_numpy(buffer) + 0, freeze=True)
    for _ in range(4):
        buffer += 1
        assert_same(compiled(), gk.tensor(buffer))
    assert len(traces_of(compiled)) == 2


def test_another_use_of_the_contents_is_guarded():
    assert checked(lambda a: gk.tensor(a) * float(a[0, 0]), floats(2, 2, 2), dynamic=True) == 3


def test_an_array_that_the_call_writes():
    def function(array, view):
        before = gk.tensor(array)
        view[0] += 1
        return before, gk.tensor(array)

    compiled = gk.compile(function, dynamic=True)
    for ours in floats(2, 2, 2):
        theirs = ours.copy()
        assert_same(compiled(ours, ours[1]), function(theirs, theirs[1]))
        np.testing.assert_array_equal(ours, theirs)


def test_an_input_that_comes_to_share_memory_with_an_array_that_the_call_writes():
    def function(array, written):
        written[0] = 5
        return gk.tensor(array)

    compiled, (apart, ours) = gk.compile(function, dynamic=True), floats(2, 2)
    compiled(apart, ours.copy())
    theirs = ours.copy()
    assert_same(compiled(ours, ours[:]), function(theirs, theirs[:]))


def test_a_large_table_among_the_state_is_not_copied_by_each_call():
    table = np.broadcast_to(np.float32(1), (1 << 23, 4))
    with pytest.raises(gk.CompileError, match=r"from_numpy\(\) outside"):
        gk.compile(lambda: gk.tensor(table)[0])()


def test_a_later_write_reaches_neither_a_result_nor_a_backward_pass():
    weight, (array,) = gk.ones(4, requires_grad=True), floats(3)
    expected = gk.tensor(array)
    copy, loss = gk.compile(lambda a: (gk.tensor(a), (weight * a).sum()), dynamic=True)(array)
    array[...] = 0
    loss.backward()
    assert_same((copy, weight.grad), (expected, expected.sum(0)))


def test_a_write_to_shared_memory_is_refused_as_it_is_for_a_fixed_array():
    with pytest.raises(RuntimeError, match="cannot reach a NumPy array"):
        gk.compile(lambda a: gk.from_numpy(a).add_(1), dynamic=True)(*floats(2))
