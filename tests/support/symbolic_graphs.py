"""Makes graphs with symbolic sizes from traces at fixed ones, and checks every pass on them at several sizes.

A function is traced on a grid of sizes. Where the texts differ only in their numbers, each number is interpolated by a
polynomial in the sizes, and one more trace confirms the result.
"""

import functools
import itertools
import math
import re

import numpy as np
from comparing import assert_same, outcome
from hardening import GuardedProgram, PoisonedProgram

from gradkiln._capture.entry import capture_call
from gradkiln.ir.graph import Builder, Graph
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.sizes import size_of, symbols_of, value_at
from gradkiln.ir.specialisation import bindings_of, specialise
from gradkiln.ir.types import F64, TensorType
from gradkiln.passes.pipeline import PASSES

_NUMBER = re.compile(r"(?<=[\[,= ])(-?\d+(?:\.0)?)(?=[\],)>])")


def built(function, *shapes, dtype=F64):
    """Return the graph of a function that is written in the IR's own notation. A shape may be a whole type."""
    signature = Graph(symbols=tuple(sorted(symbols_of(shapes), key=str)))
    for shape in shapes:
        signature.add_input(shape if isinstance(shape, TensorType) else TensorType(dtype, shape))
    builder = Builder(signature)
    builder.graph.outputs = [function(*builder.symbols.values()).value]
    return builder.graph


def _traced(function, make_arguments, sizes):
    """Return the text around the numbers, and the numbers."""
    text = format_graph(capture_call(function, make_arguments(**sizes)).graph, locations=False)
    parts = _NUMBER.split(re.sub(r'message="[^"]*"', 'message=""', text))
    return parts[::2], parts[1::2]


def _interpolated(function, make_arguments, symbols, degree):
    # The sizes of two symbols are never equal, and none is small enough to be a special case.
    starts = [9 + 6 * place for place in range(len(symbols))]
    grid = list(itertools.product(*(range(start, start + degree + 1) for start in starts)))
    probe = [start + 4 for start in starts]
    names = [symbol.name for symbol in symbols]
    traces = [_traced(function, make_arguments, dict(zip(names, point, strict=True))) for point in (*grid, probe)]
    skeleton, probed = traces.pop()
    if any(other != skeleton for other, _ in traces):
        return None
    powers = list(itertools.product(range(degree + 1), repeat=len(symbols)))
    matrix = [[math.prod(map(pow, point, power)) for power in powers] for point in grid]
    monomials = [
        math.prod(size_of(s) for s, p in zip(symbols, power, strict=True) for _ in range(p)) for power in powers
    ]
    text = skeleton[0]
    for place, rest in enumerate(skeleton[1:]):
        numbers = [trace[1][place] for trace in traces]
        if set(numbers) == {probed[place]}:
            text += probed[place] + rest
            continue
        coefficients = np.linalg.solve(np.array(matrix, float), np.array(numbers, float)).round()
        size = sum(int(c) * monomial for c, monomial in zip(coefficients, monomials, strict=True))
        if value_at(size, dict(zip(symbols, probe, strict=True))) != float(probed[place]):
            return None
        text += f"{size}{rest}"
    return re.sub(r"full\(value=(?=[^)]*\b[a-z]\b)", "full_symbolic(value=", text)


def symbolic_trace(function, make_arguments, symbols):
    """Return the graph of a call, or None if it is no polynomial in the sizes. Symbols have names of one letter."""
    text = _interpolated(function, make_arguments, symbols, 1) or _interpolated(function, make_arguments, symbols, 2)
    declarations = "".join(f"symbol {s}(min={s.lowest}, max={s.highest}, hint={s.hint})\n" for s in symbols)
    return text and parse_graph(text.replace("\n", "\n" + declarations, 1))


def _inputs(graph):
    rng = np.random.default_rng(0)
    # Integers may be indices into any axis.
    below = min((size for value in graph.inputs for size in value.type.shape if size), default=1)
    arrays = []
    for dtype, shape in (value.type for value in graph.inputs):
        if dtype.is_floating_point:
            array = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
        else:
            array = rng.integers(0, 2 if dtype.name == "bool" else below, shape)
        arrays.append(np.asarray(array).astype(dtype.numpy))
    return arrays


def _effects(run, fixed):
    arrays = _inputs(fixed)
    return outcome(lambda: [output.ravel() for output in run(arrays)]), arrays


def check_passes(graph, points, reference=None):
    """Require the same results after each pass at each of `points`, and return the graph after each.

    `reference` gives the graph of fixed sizes that a point must agree with. The interpreter ignores kernels and
    buffers, so one native program is tried at every point too.
    """
    stages = {"backward": graph}
    for name, run_pass in PASSES.items():
        stages[name] = run_pass(stages[next(reversed(stages))])
    for stage in stages.values():
        assert format_graph(parse_graph(text := format_graph(stage))) == text
    runs = {name: functools.partial(interpret, stage) for name, stage in stages.items()}
    runs["guarded native code"] = GuardedProgram(stages["memory"])
    runs["native code"] = PoisonedProgram(stages["memory"]).on_arrays
    for point in (tuple(graph.hints().values()), *points):
        bindings = bindings_of(graph, point)
        fixed = reference(bindings) if reference else specialise(graph, bindings)
        expected = _effects(functools.partial(interpret, fixed), fixed)
        for name, run in runs.items():
            assert_same(
                _effects(functools.partial(run, sizes=point), fixed), expected, where=f"after {name} at {point}"
            )
    return stages
