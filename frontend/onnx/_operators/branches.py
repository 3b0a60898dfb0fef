"""`If`, and the trial trace that tells what a body gives before it is recorded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gradkiln._capture.control.closing import Traced, running_trace
from gradkiln._capture.control.entry import cond
from gradkiln._capture.control.trees import flatten
from gradkiln._capture.recording.body import Body
from gradkiln._core.data_sizes import size_from
from gradkiln._core.grad_mode import no_grad
from gradkiln._core.modes import modes
from gradkiln._core.pytree import tree_map
from gradkiln._core.tensors import read, shape_of
from gradkiln._ops.creation import full
from gradkiln._ops.random import generator_for
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import Dim, provable, refined, symbols_of
from gradkiln.ir.types import I64
from gradkiln.onnx._operators import random
from gradkiln.onnx._operators.record import Decision, Subgraph, Translations
from gradkiln.onnx._operators.shapes import gathered_into
from gradkiln.onnx._size_arrays import SizeArray
from gradkiln.onnx._values import Value, as_tree, from_tree

_T = TypeVar("_T")


def on_trial(function: Callable[..., _T], *like: Tensor) -> tuple[_T, Callable[[Dim], bool]]:
    """Trace a body and throw its ops away. Return its result, and a test for sizes that mean something outside it.

    It is given tensors of the types of `like`, of whose elements nothing is known.
    """
    body, sizes = Body("the body of an ONNX node"), running_trace().sizes.scope.data

    def is_outer(size: Dim) -> bool:
        return all(sizes.origin_of(x).body is not body for x in symbols_of(refined(size)) if x.from_data)

    values = [body.parameter(x.value.type, x.value) for x in map(Traced.of, like)]
    return body.run(lambda: function(*(Traced(value).tensor() for value in values)), ()), is_outer


@contextlib.contextmanager
def rehearsal(*bodies: Subgraph) -> Iterator[None]:
    """A context in which bodies run to find a size. When they run again, they draw the same random numbers."""
    is_random = any(node.op in random.TRANSLATIONS for body in bodies for node in body.graph.walk())
    generator = generator_for(None, None)
    state = generator._state.clone() if is_random else None
    with no_grad():
        yield
    if state is not None:
        generator.set_state(state)


def _trees(branch: Subgraph) -> list[Any]:
    return list(map(as_tree, branch()))


def _sizes_of(branch: Subgraph, places: list[tuple[int, int]]) -> list[Tensor]:
    tensors, _ = flatten(_trees(branch), "a branch")
    return [full((), tensors[number].size(axis), dtype=I64) for number, axis in places]


def _in_shapes(branch: Subgraph, shapes: list[list[Dim]]) -> Any:
    """Return a branch's results in shapes that they are known to have whenever it runs, though nothing proves it."""
    tensors, tree = flatten(_trees(branch), "a branch")
    return tree.filled(map(gathered_into, tensors, shapes))


def _traced(condition: Tensor, branches: tuple[Subgraph, Subgraph], advice: str) -> list[Any]:
    """Record a `cond`. A size on which the branches differ comes from an earlier `cond` that gives only that."""
    trials = [on_trial(functools.partial(_trees, branch)) for branch in branches]
    (ours, one), (theirs, other) = (flatten(trees, "a branch") for trees, _ in trials)
    kinds = [tree_map(lambda x: x if x is None else (x.dtype, x.ndim), trees) for trees, _ in trials]
    if kinds[0] != kinds[1]:
        running_trace().refuse(f"an If node's branches give {one} and {other}, and data decides which; {advice}")
    shapes, is_outer = [list(shape_of(x)) for x in ours], trials[0][1]
    places = [
        (number, axis)
        for number, x in enumerate(theirs)
        for axis, (a, b) in enumerate(zip(shapes[number], shape_of(x), strict=True))
        if not (is_outer(a) and provable(a == b))
    ]
    if places:
        with rehearsal(*branches):
            sizes = cond(condition, lambda: _sizes_of(branches[0], places), lambda: _sizes_of(branches[1], places))
        for (number, axis), size in zip(places, sizes, strict=True):
            shapes[number][axis] = size_from(read(size), "a size that a branch gives")
    results: list[Any] = cond(
        condition, lambda: _in_shapes(branches[0], shapes), lambda: _in_shapes(branches[1], shapes)
    )
    return results


def _if(condition: Decision, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    assert not isinstance(condition, SizeArray)
    if isinstance(condition, Tensor) and modes.trace:
        return list(map(from_tree, _traced(condition, (then_branch, else_branch), then_branch.advice)))
    return (then_branch if condition.item() else else_branch)()


TRANSLATIONS: Translations = {"If": _if}
