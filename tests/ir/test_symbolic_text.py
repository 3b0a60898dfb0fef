"""IR text that declares symbols, and the interpreter's binding of them."""

import numpy as np
import pytest
from ir_text import assert_text, graph_of

from gradkiln._backend.compiling import compile_graph
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.op import IRError
from gradkiln.ir.sizes import SizeError, value_at
from gradkiln.ir.verifier import verify
from gradkiln.runtime.storage import address_of

MEAN_OF_PAIRS = """
    symbol batch(min=0, max=64, hint=8)
    symbol n(min=1, max=100, hint=10)
    input %x: f32[batch,2*n+1]
    input %weights: f32[batch]
    %pairs: f32[batch,n,2] = view(%x, layout=<[batch,n,2] * [2*n+1,2,1] + 1>)
    %mean: f32[batch,1,2] = call(%pairs) body {
      input %0: f32[batch,n,2]
      %1: f32[batch,1,2] = sum(%0, axes=[1])
      %2: f32[batch,1,2] = full_symbolic(value=n)
      %3: f32[batch,1,2] = div(%1, %2)
      return %3
    }
    return %mean
"""


def test_text_with_symbols_prints_as_it_was_read():
    assert_text(graph_of(MEAN_OF_PAIRS), MEAN_OF_PAIRS)


@pytest.mark.parametrize(("batch", "n"), [(0, 1), (3, 7), (64, 100)])
def test_the_inputs_give_the_symbols_their_values(batch, n):
    x = np.random.default_rng(0).random((batch, 2 * n + 1), np.float32)
    (mean,) = interpret(graph_of(MEAN_OF_PAIRS), [x, np.ones(batch, np.float32)])
    np.testing.assert_allclose(mean, x[:, 1:].reshape(batch, n, 2).mean(1, keepdims=True), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("x", "weights", "message"),
    [
        ((65, 3), (65,), "expected batch to be from 0 to 64, but it is 65"),
        ((2, 1), (2,), "expected n to be from 1 to 100, but it is 0"),
        ((2, 4), (2,), r"type f32\[batch,2\*n\+1\] with batch = 2, n = 1, but got one of shape \[2, 4\]"),
        ((2, 3), (3,), r"type f32\[batch\] with batch = 2, n = 1, but got one of shape \[3\]"),
        ((2,), (2,), r"but got one of shape \[2\]"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(x, weights, message):
    with pytest.raises(IRError, match=message):
        interpret(graph_of(MEAN_OF_PAIRS), [np.ones(shape, np.float32) for shape in (x, weights)])


def with_line(line):
    symbols = "symbol m(min=1, max=9, hint=2)\nsymbol n(min=0, max=9, hint=2)"
    return graph_of(f"{symbols}\ninput %x: f32[m,n]\n{line}\nreturn")


@pytest.mark.parametrize(
    "source",
    [
        "n-1",
        "-n//2",
        "-(n//2)",
        "n-7//m",
        "n - -3",
        "3*n//4*m",
        "2*(n+1)*(m-3)",
        "(n-m)//4",
        "n//(2*m)//2",
        "n*n//(m*m)",
        "max(n-2, min(m, 4))-n",
    ],
)
def test_an_expression_has_pythons_meaning_and_so_has_its_printed_form(source):
    def parsed(text):
        return with_line(f"%y: i64[] = full_symbolic(value={text})").nodes[0].attrs["value"]

    size, symbols = parsed(source), with_line("").symbols
    assert parsed(str(size)) == size
    for m, n in np.ndindex(9, 10):
        numbers = {"m": m + 1, "n": n}
        value = value_at(size, {symbol: numbers[symbol.name] for symbol in symbols})
        assert value == eval(source, dict(numbers)) == eval(str(size), dict(numbers))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("input %y: f32[k]", "line 5: expected a size, found 'k'"),
        ("input %y: f32[n-1]", "found 'n-1', which may be negative"),
        ("input %y: f32[m//n]", "expected a positive divisor, found 'n'"),
        ("input %y: f32[n*999999999999]", "at most 1 TiB"),
        (f"input %y: f32[{'*'.join(['(m+n+1)'] * 40)}]", "too many terms"),
        (f"input %y: f32[{'(' * 5000}]", "line 5"),
        ("symbol n(min=1, max=2, hint=1)", "the name n is taken"),
        ("symbol f32(min=1, max=2, hint=1)", "the name f32 is taken"),
        ("symbol k(min=1, max=99, hint=99, at_most=[m])", "the hint of k is not within its bounds"),
        ("symbol k(min=1, max=9, hint=1, at_most=[k])", "expected an integer, found 'k'"),
        ("symbol k(min=1, max=9, hint=1, below=[m])", "expected at_least or at_most"),
        ('require m = n else "why"', "expected a comparison"),
        ("symbol k(min=1, max=2, hint=3)", "min <= hint <= max"),
        ("%y: f32[1,n] = sum(%x, axes=[n])", "axes cannot depend on a symbol"),
        ("%y: f32[m] = full(value=n)", "line 5: full.*needs full_symbolic"),
        (f"%y: f32[m] = full_symbolic(value=n*{10**400})", "may not fit in an i64"),
        ("%y: f32[m] = full_symbolic(value=2)", "expected a size that depends on a symbol"),
        ("%y: f32[m] = constant(value=[1,2])", "line 5"),
        (
            "%y: f32[m] = view(%x, layout=<[m] * [1] + 0>)",
            "cannot tell whether m <= m\\*n, with m from 1 to 9, n from 0",
        ),
        ("%y: f32[n,m] = empty()\n%z: f32[m,n] = add(%x, %y)", "expected 2 operands of one type"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_text_is_refused(line, message):
    with pytest.raises(IRError, match=message):
        with_line(line)


@pytest.mark.parametrize(
    "size",
    [
        "+".join(f"s{i}*s{i}-s{i}+s{i}//2*s{(i + 7) % 30}" for i in range(30)),
        f"({'*'.join(['s9'] * 12)})//(1+{'+'.join(f's{i}' for i in range(10))})-1",
    ],
    ids=["proof", "quotient"],
)
def test_a_size_that_takes_exponential_work_is_given_up_on(size):
    symbols = "".join(f"symbol s{i}(min=0, max=3, hint=1)\ninput %x{i}: f32[s{i}]\n" for i in range(30))
    with pytest.raises(IRError, match="may be negative"):
        with_line(f"{symbols}input %y: f32[{size}]")


WINDOW = """
    symbol past(min=0, max=15, hint=3)
    symbol new(min=1, max=16, hint=2, at_least=[past//4], at_most=[16-past])
    require new != 5 else "not \\"5\\""
    input %table: f32[16]
    %window: f32[new] = view(%table, layout=<[new] * [1] + past>)
    return %window
"""


def test_dependent_bounds_and_requirements_are_printed_as_they_were_written():
    assert_text(graph_of(WINDOW), WINDOW)
    with pytest.raises(IRError, match="cannot tell whether"):
        graph_of(WINDOW.replace(", at_most=[16-past]", ""))


def test_symbols_that_are_no_axis_are_given_with_the_call_and_checked():
    graph, table = graph_of(WINDOW), np.arange(16, dtype=np.float32)
    native = compile_graph(graph)
    for run in (lambda *sizes: interpret(graph, [table], sizes)[0], lambda *s: native([address_of(table)], s)[0].array):
        assert run(13, 3).tolist() == [13, 14, 15]
        with pytest.raises(SizeError, match="expected new to be at most 16-past, with past = 13, new = 4"):
            run(13, 4)
        with pytest.raises(SizeError, match="expected new to be at least past//4, with past = 13, new = 2"):
            run(13, 2)
        with pytest.raises(SizeError, match='not "5", with past = 0, new = 5'):
            run(0, 5)
    with pytest.raises(IRError, match="no input gives past its value"):
        interpret(graph, [table])


def test_a_graph_must_list_its_symbols_and_in_order():
    graph = graph_of(WINDOW)
    past, new = graph.symbols
    for symbols, message in (((past,), "does not list"), ((new, past), "not listed before it"), ((past, past), "name")):
        graph.symbols = symbols
        with pytest.raises(IRError, match=message):
            verify(graph)
