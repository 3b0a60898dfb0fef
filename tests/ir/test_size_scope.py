"""What a trace learns about its sizes, checked against plain arithmetic on every small value."""

import itertools
import operator
import random

import pytest

from gradkiln.ir.layout import dense
from gradkiln.ir.sizes import SizeError, SizeScope, holds, maximum, minimum, provable, refined, value_at

RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def learnt(question, **values):
    """Return what each size has become once a question has been asked."""
    scope = SizeScope()
    with scope:
        sizes = [scope.declare(name, value) for name, value in values.items()]
        assert holds(question(*sizes))
        assert provable(question(*sizes))
        return [str(size) for size in refined(tuple(sizes))], {s.name: s for s in scope.symbols}


@pytest.mark.parametrize(
    ("question", "values", "expected"),
    [
        (lambda a, b: a == b, {"a": 3, "b": 3}, ["a", "a"]),
        (lambda a, b: a * 4 == 12, {"a": 3, "b": 3}, ["3", "b"]),
        (lambda a, b, c: a == b + c, {"a": 5, "b": 2, "c": 3}, ["b+c", "b", "c"]),
        (lambda a, b, c, d: a * b == c * d, {"a": 8, "b": 8, "c": 8, "d": 8}, ["a", "b", "a", "b"]),
        (lambda a, b, c, d: a * b == c * d, {"a": 2, "b": 5, "c": 2, "d": 5}, ["a", "b", "a", "b"]),
        (lambda n, h, w: n * h * w % 784 == 0, {"n": 4, "h": 28, "w": 28}, ["n", "28", "28"]),
        (lambda n, t: n * t == n * (t // 4) * 4, {"n": 4, "t": 8}, ["n", "4*t_by_4"]),
        (lambda n, c: n * c % 3 == 0, {"n": 24, "c": 4}, ["3*n_by_3", "4"]),
        (lambda h: (h - 1) // 2 * 2 + 2 == h, {"h": 6}, ["2*h_by_2"]),
        (lambda t: minimum(t, 64) == t, {"t": 6}, ["t"]),
        (lambda h: h // 32 == 7, {"h": 230}, ["h"]),
    ],
)
def test_an_equation_fixes_as_little_as_it_can(question, values, expected):
    assert learnt(question, **values)[0] == expected


def test_inequalities_become_bounds():
    _, symbols = learnt(lambda n: (n - 3) // 2 >= 1, n=9)
    assert symbols["n"].lowest == 5
    _, symbols = learnt(lambda a, b: a * b != 0, a=9, b=4)
    assert [symbols[name].lowest for name in "ab"] == [1, 1]
    _, symbols = learnt(lambda past, new: past + new <= 1024, past=9, new=4)
    assert (symbols["past"].highest, [str(bound) for bound in symbols["new"].at_most]) == (1024, ["1024-past"])


def test_a_bound_in_other_symbols_is_provable_after_the_scope():
    scope = SizeScope()
    with scope:
        past, new = scope.declare("past", 9), scope.declare("new", 4)
        assert past + new <= 1024
        past, new = refined((past, new))
    assert provable((past + new - 1) * 768 + 767 < 1024 * 768)
    assert not provable(past + new < 1024)
    with pytest.raises(SizeError):
        range(past)


def test_caches_keep_nothing_that_a_scope_has_refined():
    scope = SizeScope()
    with scope:
        a, b = scope.declare("a", 3), scope.declare("b", 3)
        assert holds(a == b)
        assert dense((b, 17)) == dense((a, 17))
        assert operator.index(a) == 3
        dense((a, 17))
    assert [type(size) for size in dense((3, 17)).shape] == [int, int]


def _expression(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        choice = rng.randrange(5)
        number = rng.randrange(5)
        return lambda sizes: sizes[choice] if choice < 3 else number
    left, right, divisor = _expression(rng, depth - 1), _expression(rng, depth - 1), rng.randrange(2, 5)
    function = rng.choice([operator.add, operator.sub, operator.mul, minimum, maximum, operator.floordiv, operator.mod])
    if function in (operator.floordiv, operator.mod):
        return lambda sizes: function(left(sizes), divisor)
    return lambda sizes: function(left(sizes), right(sizes))


def _admitted(scope, values):
    """Return the value of each symbol if a call with these sizes fits the facts."""
    names = {symbol.name: value for symbol, value in zip(scope.declared, values, strict=True)}

    def evaluate(polynomial):
        return polynomial.evaluate({symbol: names[symbol.name] for symbol in polynomial.symbols})

    for name, definition in scope.derived.items():
        names[name] = evaluate(definition)
    if all(RELATIONS[fact.relation](evaluate(fact.left), evaluate(fact.right)) for fact in scope.facts):
        return {symbol: names[symbol.name] for symbol in scope.symbols}
    return None


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_every_call_that_fits_the_facts_gets_the_same_answers(first_seed):
    for seed in range(first_seed, first_seed + 40):
        rng = random.Random(seed)
        example = [rng.randrange(7) for _ in range(3)]
        questions = [(_expression(rng, 2), _expression(rng, 2), rng.choice([*RELATIONS.values()])) for _ in range(4)]

        def answers(sizes, questions=questions):
            return [holds(relation(left(sizes), right(sizes))) for left, right, relation in questions]

        scope = SizeScope()
        with scope:
            sizes = tuple(scope.declare(name, value) for name, value in zip("abc", example, strict=True))
            assert answers(sizes) == answers(example), seed
            sizes = refined(sizes)
        assert _admitted(scope, example) is not None, seed
        for values in itertools.product(range(7), repeat=3):
            if (bindings := _admitted(scope, values)) is not None:
                assert answers(values) == answers(example), seed
                assert value_at(sizes, bindings) == values, seed
                assert all(symbol.admits(bindings) for symbol in bindings), seed
