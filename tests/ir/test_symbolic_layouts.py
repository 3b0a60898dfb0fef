"""What the algebra of layouts says of symbolic sizes, against brute force at every value of the symbols."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gradkiln.ir.domain import Domain
from gradkiln.ir.layout import Layout, are_disjoint, coalesce, compose, dense, is_permutation, may_repeat
from gradkiln.ir.sizes import SizeSymbol, minimum, provable, size_of, value_at

SYMBOLS = SizeSymbol("n", 0, 4, 1), SizeSymbol("m", 1, 5, 3)
n, m = map(size_of, SYMBOLS)
POINTS = [dict(zip(SYMBOLS, values, strict=True)) for values in itertools.product(range(5), range(1, 6))]
SHAPES = st.lists(st.sampled_from([1, 2, 3, n, m, m + 1, 2 * n]), min_size=1, max_size=3).map(tuple)
THOROUGH = settings(max_examples=200, deadline=None)


def positions(layout, point):
    grids = np.indices([value_at(size, point) for size in layout.shape])
    moves = (grid * value_at(stride, point) for grid, stride in zip(grids, layout.strides, strict=True))
    return np.ravel(sum(moves, value_at(layout.offset, point))).tolist()


@st.composite
def views(draw, shape):
    """Return some slices, a flip, a broadcast or a window of `shape`, with its axes in any order."""
    layout = dense(shape)
    for axis, size in enumerate(shape):
        slices = [(0, size, 1), (size - 1, size, -1), (0, (size + 1) // 2, 2), (1, size // 2, 2)]
        slices += [(0, minimum(size, 2), 1), (size // 2, size - size // 2, 1)]
        if provable(size >= 1):
            slices += [(0, 1, 1), (size - 1, 1, 1), (1, size - 1, 1), (0, m, 0)]
        start, length, step = draw(st.sampled_from(slices) | st.just(slices[0]))
        layout = layout.sliced(axis, start, length, step)
    if provable(layout.shape[0] >= 2) and draw(st.booleans()):
        layout = Layout((2, layout.shape[0] - 1, *layout.shape[1:]), layout.strides[:1] + layout.strides, layout.offset)
    return layout.permuted(draw(st.permutations(range(len(layout.shape)))))


@THOROUGH
@given(st.data(), SHAPES)
def test_what_is_said_of_one_layout_holds_at_every_size(data, shape):
    layout, numel = data.draw(views(shape)), dense(shape).numel
    for point in POINTS:
        visited = positions(layout, point)
        assert positions(coalesce(layout), point) == visited
        assert not visited or [value_at(end, point) for end in layout.span()] == [min(visited), max(visited) + 1]
        assert may_repeat(layout) or len(set(visited)) == len(visited)
        assert not is_permutation(layout, numel) or sorted(visited) == list(range(value_at(numel, point)))


@THOROUGH
@given(st.data(), SHAPES)
def test_disjoint_layouts_share_no_position_at_any_size(data, shape):
    a, b = data.draw(views(shape)), data.draw(views(shape))
    assert not are_disjoint(a, b) or all(set(positions(a, point)).isdisjoint(positions(b, point)) for point in POINTS)


@THOROUGH
@given(st.data(), SHAPES)
def test_a_composition_visits_what_the_two_views_would_at_every_size(data, shape):
    inner = data.draw(views(shape))
    outer = data.draw(views(data.draw(st.sampled_from([inner.shape, inner.shape[::-1], (inner.numel,)]))))
    if composed := compose(outer, inner):
        for point in POINTS:
            through = positions(inner, point)
            assert positions(composed, point) == [through[position] for position in positions(outer, point)]


def test_the_easy_cases_are_not_given_up():
    whole = dense((n, m, 6))
    assert coalesce(whole) == Layout((6 * n * m,), (1,))
    assert is_permutation(whole.permuted([2, 0, 1]), whole.numel) and not may_repeat(whole.sliced(1, 1, m - 1))
    assert are_disjoint(whole.sliced(2, 0, 2), whole.sliced(2, 2, 4))
    assert are_disjoint(whole.sliced(1, 0, m - 1), whole.sliced(1, m - 1, 1))
    flipped = dense((6, m, n)).sliced(1, m - 1, m, -1)
    assert compose(flipped, whole.permuted([2, 1, 0])) == Layout((6, m, n), (1, -6, 6 * m), 6 * m - 6)


def test_a_domain_is_split_only_where_sizes_provably_divide():
    rows = Domain.of((n, m, 6), [2])
    assert rows.split((n, m, 2, 3)) == Domain((n, m, 2, 3), (False, False, True, True))
    assert rows.merge(Domain.of((m * n,))) == rows
    assert rows.split((n, 3, 2 * m)) is None and rows.merge(Domain.of((n, n))) is None
