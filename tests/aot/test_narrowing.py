"""Export says which line narrows a declared range, its advice works, and ends that are left out are inferred."""

import inspect
import itertools

import pytest
from exporting import exported
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gradkiln as gk
from gradkiln.aot import ConstraintViolationError, Dim
from gradkiln.aot._export import traced

TABLE = gk.arange(16.0)


def third(a):
    b = a * 2
    return b[2]  # here


def positions(a):
    b = a * 2
    return b + TABLE[: len(a.shape) * a.shape[0]]  # here


def fixed(a):
    b = a * 2
    return b + TABLE[:8]  # here


def in_fours(a):
    b = a * 2
    return b.view(-1, 4)  # here


def odd(a):
    return a[1:].view(-1, 2)  # here


def not_three(a):
    return a if a.shape[0] == 3 else -a  # here


def added(a, b):
    c = a * 2
    return c + b  # here


def doubled(a, b):
    return gk.cat([a, a, a[:1]]) + b  # here


def joined(a, b, c):
    return gk.cat([a, b]) * c  # here


def limited(a, b):
    assert a.shape[0] + b.shape[0] <= 16  # here
    return gk.cat([a, b])


def entry_of(function, sizes, declared):
    entry = function, tuple(map(gk.zeros, sizes)), [{0: dim} for dim in declared]
    return traced({"main": entry}, freeze=False).manifest.entries[0]


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_narrowing.py:{first + next(n for n, line in enumerate(lines) if '# here' in line)} needs "


A, B, C = (Dim(name, min=1, max=highest) for name, highest in (("a", 20), ("b", 12), ("c", 40)))


@pytest.mark.parametrize(
    ("function", "sizes", "declared", "finding", "advice"),
    [
        (third, [8], [A], "leaves a from 3 to 20", {"a": "Dim('a', min=3, max=20)"}),
        (third, [8], [Dim("a", min=1)], "leaves a at least 3", {"a": "Dim('a', min=3)"}),
        (positions, [8], [A], "leaves a from 1 to 16", {"a": "Dim('a', min=1, max=16)"}),
        (positions, [9], [2 * A + 1], "leaves a from 1 to 7", {"a": "Dim('a', min=1, max=7)"}),
        (fixed, [8], [A], "fixes a at 8", {"a": "8"}),
        (fixed, [8], [Dim("a")], "fixes a at 8", {"a": "8"}),
        (fixed, [8], [Dim.DYNAMIC], "fixes a.shape[0] at 8", {"a.shape[0]": "8"}),
        (in_fours, [8], [A], "makes a a multiple of 4", {"a": "4*Dim('a_by_4', min=1, max=5)"}),
        (odd, [9], [Dim("a", max=20)], "makes a a multiple of 2 plus 1", {"a": "2*Dim('a_by_2', max=9) + 1"}),
        (not_three, [8], [A], "leaves a from 4 to 20", {"a": "Dim('a', min=4, max=20)"}),
        (added, [5, 5], [A, B], "ties b to a", dict.fromkeys("ab", "Dim('a', min=1, max=12)")),
        (doubled, [5, 11], [A, B], "ties b to a", {"a": "Dim('a', min=1, max=5)", "b": "2*Dim('a', min=1, max=5) + 1"}),
        (joined, [2, 3, 5], [A, B, C], "makes c follow from other sizes", {"c": "Dim('c')"}),
        (limited, [2, 3], [Dim("a", min=1, max=9), B], "each call checks it", {"b": "Dim('b', min=1)"}),
    ],
)
def test_the_line_is_named_and_the_advice_works(function, sizes, declared, finding, advice):
    with pytest.raises(ConstraintViolationError) as caught:
        entry_of(function, sizes, declared)
    error = caught.value
    assert any(line_of(function) in line and line.endswith(finding) for line in error.findings), error
    assert {name: repr(new) for name, new in error.advice.items()} == advice
    assert all(f"For {name}, write {new} instead of " in str(error) for name, new in advice.items())
    new = {name: eval(text) for name, text in advice.items()}
    revised = [
        dim.factor * new.get(dim.root.name, dim.root) + dim.constant if isinstance(dim, Dim) else new["a.shape[0]"]
        for dim in declared
    ]
    entry_of(function, sizes, revised)


@pytest.mark.parametrize(
    ("function", "sizes", "declared"),
    [
        (third, [8], [Dim("a", max=20)]),
        (positions, [8], [Dim("a", min=1)]),
        (in_fours, [8], [Dim("a")]),
        (odd, [9], [Dim.DYNAMIC(min=1)]),
        (added, [5, 5], [Dim("a"), Dim("b", max=20)]),
        (joined, [2, 3, 5], [Dim("a"), Dim("b"), Dim("c")]),
        (limited, [2, 3], [Dim("a", min=0, max=16), Dim("b")]),
    ],
)
def test_left_out_ends_admit_what_eager_mode_does(tmp_path, function, sizes, declared):
    examples = tuple(map(gk.zeros, sizes))
    program = exported(tmp_path, function, examples, dynamic_shapes=[{0: dim} for dim in declared])
    # Sizes 0 and 1 would broadcast or be ambiguous, which the trace did not see.
    for lengths in itertools.product(range(2, 20, len(sizes)), repeat=len(sizes)):
        args = [gk.randn(length) for length in lengths]
        try:
            expected = function(*args)
        except (RuntimeError, IndexError, AssertionError):
            with pytest.raises(ValueError, match=r"^main: .*\.shape\[0\]"):
                program(*args)
        else:
            assert gk.equal(program(*args), expected)


def test_auto_takes_a_fixed_size_and_a_hole():
    assert not entry_of(fixed, [8], [Dim.AUTO]).symbols
    (requirement,) = entry_of(not_three, [8], [Dim.AUTO]).requirements
    assert requirement.endswith(f"{line_of(not_three)}a.shape[0] != 3")


def test_an_example_of_one_may_be_the_cause():
    with pytest.raises(ConstraintViolationError, match=r"fixes a at 1 \(if only that size is treated apart"):
        entry_of(lambda a: a if a.shape[0] == 1 else -a, [1], [A])


TERMS = st.sampled_from(["a", "b", "c", "a + b", "2 * a", "b + 1", "a * b", "c // 2", "a % 3", "c - a", "2", "4", "9"])
QUESTIONS = st.lists(st.tuples(TERMS, st.sampled_from(["==", "<=", "<"]), TERMS).map(" ".join), min_size=1, max_size=3)
DECLARED = st.tuples(st.integers(2, 6), st.sampled_from([None, 0, 2]), st.sampled_from([None, 6, 8]))


@given(QUESTIONS, st.tuples(DECLARED, DECLARED, DECLARED))
@example(["c - a < 4", "2 * a == 9"], ((3, None, 6), (5, 0, 8), (5, 0, 8)))
@example(["2 <= a % 3"], ((6, None, 8), (4, 0, 8), (2, 0, 8)))
@settings(max_examples=settings().max_examples // 5)
def test_any_advice_works_and_any_call_that_passes_answers_as_the_example(tmp_path_factory, questions, declared):
    answers = eval(f"lambda a, b, c: [{', '.join(questions)}]")
    examples, folder = tuple(size for size, _, _ in declared), tmp_path_factory.getbasetemp()
    dims = {
        name: Dim(name, min=lowest, max=highest) for name, (_, lowest, highest) in zip("abc", declared, strict=True)
    }
    try:
        program = exported(folder, answers, examples, dynamic_shapes=dims)
    except ConstraintViolationError as error:
        dims |= error.advice
        program = exported(folder, answers, examples, dynamic_shapes=dims)
    # Only where every end is given must every call pass.
    is_promised = all(isinstance(d, Dim) and d.name == name and None not in (d.min, d.max) for name, d in dims.items())
    for sizes in (examples, *itertools.product((0, 1, 2, 3, 5, 6, 8), repeat=3)):
        try:
            assert program(*sizes) == answers(*sizes)
        except ValueError:
            assert sizes != examples
            assert not (is_promised and all(d.min <= n <= d.max for d, n in zip(dims.values(), sizes, strict=True)))
