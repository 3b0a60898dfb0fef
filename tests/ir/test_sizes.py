"""Symbolic sizes against the same arithmetic on plain ints, at every value of their symbols."""

import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradkiln.ir.sizes import (
    SizeError,
    SizeSymbol,
    exact_quotient,
    hint,
    is_symbolic,
    long_division,
    maximum,
    minimum,
    possible,
    provable,
    size_of,
    upper_bound,
    value_at,
)

SYMBOLS = SizeSymbol("n", 0, 6, 3), SizeSymbol("m", 1, 5, 2), SizeSymbol("k", 2, 9, 9)
n, m, k = map(size_of, SYMBOLS)
POINTS = [
    dict(zip(SYMBOLS, values, strict=True))
    for values in itertools.product(*(range(symbol.lowest, symbol.highest + 1) for symbol in SYMBOLS))
]
# Each with its meaning on arrays of numbers.
OPERATIONS = {
    **{function: function for function in (operator.add, operator.sub, operator.mul)},
    minimum: np.minimum,
    maximum: np.maximum,
}
RELATIONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
THOROUGH = settings(max_examples=300, deadline=None)


def values(size):
    return np.array([value_at(size, point) for point in POINTS], object)


@st.composite
def sizes(draw, depth=3):
    """Return a size, and what plain arithmetic gives at each point."""
    if not depth or not draw(st.integers(0, 4)):
        leaf = draw(st.sampled_from([n, m, k]) | st.integers(-4, 8))
        return leaf, values(leaf)
    a, a_values = draw(sizes(depth - 1))
    operation = draw(st.sampled_from([*OPERATIONS, operator.floordiv, operator.mod]))
    if operation in OPERATIONS:
        b, b_values = draw(sizes(depth - 1))
        return operation(a, b), OPERATIONS[operation](a_values, b_values)
    divisor = draw(st.sampled_from([1, 2, 3, 4, 6, m, 2 * m, n + 1, m * k, k - 1, k // 2]))
    return operation(a, divisor), operation(a_values, values(divisor))


@THOROUGH
@given(sizes())
def test_arithmetic_is_that_of_ints(drawn):
    size, expected = drawn
    assert values(size).tolist() == expected.tolist()
    assert values(abs(size)).tolist() == abs(expected).tolist()
    assert hint(size) == expected[POINTS.index({symbol: symbol.hint for symbol in SYMBOLS})]
    assert upper_bound(size) >= expected.max()


@THOROUGH
@given(sizes(), sizes(2), st.sampled_from(RELATIONS))
def test_what_is_provable_always_holds_and_what_is_not_possible_never_does(left, right, relation):
    (a, a_values), (b, b_values) = left, right
    # The claims that are nearest to being true are those that a prover would get wrong.
    gaps = a_values - b_values
    for shift in (0, gaps.min(), gaps.min() + 1, gaps.max() - 1, gaps.max()):
        condition, truth = relation(a, b + shift), relation(a_values, b_values + shift)
        assert not provable(condition) or truth.all()
        assert possible(condition) or not truth.any()


@given(sizes(2), sizes(2), sizes(2))
def test_the_laws_of_a_ring_give_equal_sizes_with_equal_hashes(x, y, z):
    a, b, c = x[0], y[0], z[0]
    assert len({a * (b + c), c * a + b * a}) == 1
    assert type(a + b - a - b) is int


@given(sizes(2), sizes(2))
def test_long_division_loses_nothing_and_finds_a_factor(x, y):
    a, b = x[0], y[0]
    if b == 0:
        assert exact_quotient(a, b) is None
        return
    quotient, remainder = long_division(a, b)
    assert quotient * b + remainder == a
    assert exact_quotient(a * b, b) == a


def test_the_facts_that_views_and_convolutions_need_are_proved():
    h, w = (size_of(SizeSymbol(name, 3, 4096, 224)) for name in "hw")
    down, across = (h - 3) // 2 + 1, (w - 3) // 2 + 1
    assert provable(m * (2 * down * w + 2 * across) < m * h * w + m * w)
    half, quarter = ((h + stride - 1) // stride for stride in (2, 4))
    assert provable(2 * quarter * w <= (half + 1) * w) and provable(((h + 1) // 4 + 1) * w >= quarter * w)
    assert provable(n * m >= n) and provable(k * k > k) and provable(n % m < m) and provable(n // 4 * m >= 0)
    assert provable(minimum(n, 4) <= n) and provable(maximum(n, m) * k >= m * k)
    assert -(-n // 4) == (n + 3) // 4 and (2 * n + 1) // 4 == n // 2 and (n * m + m - 1) // m == n
    assert maximum(n, m) == maximum(m, n) and maximum(m, 1) == m and n // 7 == 0


def test_quotients_of_neighbouring_dividends_are_compared_soundly():
    size = size_of(symbol := SizeSymbol("s", 0, 40, 9))
    slopes = (1, 2), (1, 3), (1, 4), (1, 6), (2, 3), (3, 4)
    quotients = [((times * size + c) // step, 6 * step // times) for times, step in slopes for c in range(step)]
    proved = 0
    for (a, a_step), (b, b_step), slack in itertools.product(quotients, quotients, (0, 12)):
        if provable((a * a_step + slack) * m >= b * b_step * m):
            proved += 1
            assert all(value_at(a * a_step + slack - b * b_step, {symbol: value}) >= 0 for value in range(41))
    assert proved > 200


@pytest.mark.parametrize(
    "use", [bool, int, float, range, math.sqrt, lambda n: bool(n > 1), lambda n: bool(n != 1), lambda n: max(n, 1)]
)
def test_a_size_never_becomes_a_number_or_an_answer_in_silence(use):
    with pytest.raises(SizeError, match=r"\bn\b"):
        use(n)


def test_bounds_decide_what_they_can():
    assert m and k > 1 and k != 1 and not k < 2 and max(k, 2) == k
    with pytest.raises(SizeError, match="may not be positive"):
        m // n


def test_equal_means_provably_equal_and_its_opposite_proves_nothing():
    assert (n, 2) != (m, 2) and 1 not in (n, m) and {n + m: "found"}[m + n] == "found"
    assert possible(n == m) and not provable(n == m) and not provable(n != m)
    assert not possible(k == 1) and is_symbolic(n + 1) and not is_symbolic(n * 0)


@pytest.mark.parametrize("bounds", [(-1, 4, 2), (2, 2, 2), (1, 4, 5)])
def test_a_symbol_needs_a_range_that_holds_its_hint(bounds):
    with pytest.raises(ValueError, match="min <= hint <= max"):
        SizeSymbol("n", *bounds)


def test_a_size_is_the_same_however_it_was_made_or_copied():
    n, again, other = (size_of(SizeSymbol("n", 0, 100, hint)) for hint in (2, 2, 3))
    size = minimum(n // 3, 7) + n * n
    table = {size: "found"}
    for same in (again * again + minimum(7, again // 3), copy.deepcopy(size), pickle.loads(pickle.dumps(size))):
        assert table.get(same) == "found"
    assert minimum(other // 3, 7) + other * other not in table


def test_a_deep_minimum_whose_terms_cancel_is_still_bounded():
    n = size_of(SizeSymbol("n", 0, 1 << 40, 9))
    rows = (n + 2) // 3
    assert provable(minimum(rows - minimum(rows, 1), 1) >= 0)
    assert provable(minimum((n + 1 - minimum(rows, n)) // 2, 1) >= 0)
    assert provable(minimum(3 % maximum(n, 1), n) >= 0)


def test_a_quotient_is_below_its_positive_dividend():
    n, m = size_of(SizeSymbol("n", 1, 1 << 40, 9)), size_of(SizeSymbol("m", 0, 1 << 40, 9))
    assert provable((n // 3 + 1) * m <= n * m) and not provable((n // 3 + 2) * m <= n * m)
