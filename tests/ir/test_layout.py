"""The algebra of layouts against brute force."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gradkiln.ir.layout import Layout, are_disjoint, coalesce, compose, may_repeat


def positions(layout):
    grids = np.indices(layout.shape)
    return sum((grid * stride for grid, stride in zip(grids, layout.strides, strict=True)), np.array(layout.offset))


@st.composite
def layouts(draw):
    axes = draw(st.lists(st.tuples(st.integers(1, 4), st.sampled_from([0, 1, -1, 2, 3, 4, -4, 6, 8, 12])), max_size=3))
    layout = Layout(tuple(size for size, _ in axes), tuple(stride for _, stride in axes))
    return layout.shifted(draw(st.integers(0, 5)) - layout.span()[0])


@given(layouts())
def test_coalescing_keeps_the_positions_and_repeats_are_found(layout):
    visited = positions(layout).ravel()
    assert positions(coalesce(layout)).ravel().tolist() == visited.tolist()
    assert layout.span() == (visited.min(), visited.max() + 1)
    assert may_repeat(layout) or len(set(visited)) == len(visited)


@given(layouts(), layouts())
def test_a_composition_visits_what_the_two_views_would(outer, inner):
    inner = inner.broadcast((outer.span()[1], *inner.shape)) if outer.span()[1] > inner.numel else inner
    if composed := compose(outer, inner):
        np.testing.assert_array_equal(positions(composed), positions(inner).ravel()[positions(outer)])


@given(layouts(), layouts())
def test_disjoint_layouts_share_no_position(a, b):
    assert not are_disjoint(a, b) or set(positions(a).ravel()).isdisjoint(positions(b).ravel())


def test_the_easy_cases_are_not_given_up():
    assert are_disjoint(Layout((5,), (3,), 0), Layout((5,), (3,), 1))
    assert compose(Layout((3, 2), (1, 3)), Layout((2, 3), (1, 2))) == Layout((3, 2), (2, 1))
    assert not may_repeat(Layout((2, 3), (1, 2)))
