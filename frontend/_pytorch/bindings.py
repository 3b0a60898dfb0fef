"""The numbers of one run of a graph: taken from its inputs, and held against what PyTorch inferred."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from gradkiln._capture.recording.scalars.from_data import comes_from_data
from gradkiln._capture.recording.scalars.scalar import value_of as traced_value
from gradkiln._core.modes import modes
from gradkiln._core.tensors import TensorBase, as_dim, impl_of, shape_of
from gradkiln._pytorch.formulas import COMPARISONS, FUNCTIONS, follows, solved, sources, symbols_in, value_of
from gradkiln._pytorch.graph import Formula, Graph, Number, Symbol, Value
from gradkiln._tensor import Tensor
from gradkiln.ir.sizes import deciding, expect, hint, is_from_data

_ADVICE = 'torch.compile(module, backend="gradkiln") can run Python that depends on it'
_EAGERLY = contextlib.nullcontext()


class Bindings:
    """The values of symbols, and of formulas whose symbols cannot be had apart.

    In a trace they may be symbolic scalars. `plain` has those of the traced call, which can be compared with no fact.
    """

    def __init__(self, outer: Bindings | None = None) -> None:
        self.known: dict[Number, Any] = dict(outer.known) if outer else {}
        self.plain: dict[Number, Any] = dict(outer.plain) if outer else {}
        self._computed: dict[Number, Any] = {}
        self._is_nested = outer is not None

    def value(self, number: Number) -> Any:
        """Evaluate a number."""
        if number not in self._computed:
            with deciding(_ADVICE) if modes.trace else _EAGERLY:
                self._computed[number] = value_of(number, self.known)
        return self._computed[number]

    def asserted(self, condition: Number, message: str) -> bool:
        """Evaluate a condition that the model asserts. One about sizes from data is checked when the call runs."""
        if modes.trace and type(condition) is Formula:
            if condition.function == "And":
                return all(self.asserted(part, message) for part in condition.operands)
            if condition.function in COMPARISONS:
                sides = [self.value(side) for side in condition.operands]
                if any(map(comes_from_data, sides)) and all(isinstance(side, int) for side in sides):
                    return expect(FUNCTIONS[condition.function](*map(as_dim, sides)), message)
        return bool(self.value(condition))

    def match(self, number: Number, given: Any) -> bool:
        """Return whether a number can be the one given, and learn what follows from that."""
        if follows(number, self.known):
            known = self.value(number) if isinstance(number, Symbol | Formula) else number
            if comes_from_data(given) or comes_from_data(known):
                return expect(as_dim(given) == as_dim(known), "the model has other sizes than PyTorch inferred")
            return bool(given == known)
        parts = solved(number, self.known)
        self.known[number], self.plain[number] = given, traced_value(given)
        for part, solution in parts:
            self.known[part], self.plain[part] = value_of(solution, self.known), value_of(solution, self.plain)
        # A division may have left a remainder.
        products = [x for x in (number, *dict(parts)) if type(x) is Formula and x.function == "Mul"] if parts else []
        return all(
            FUNCTIONS["Mul"](*(value_of(factor, self.known) for factor in product.operands)) == self.known[product]
            for product in products
            if all(follows(factor, self.known) for factor in product.operands)
        )

    def bind_inputs(self, graph: Graph, inputs: Sequence[Any]) -> None:
        """Take the symbols from some inputs, and refuse those that the graph was not made for."""
        if len(inputs) != len(graph.inputs):
            raise TypeError(f"the graph takes {len(graph.inputs)} inputs, but got {len(inputs)}")
        names = graph.names or [f"input {place}" for place in range(len(inputs))]
        for name, declared, given in zip(names, graph.inputs, inputs, strict=True):
            # In a trace, a number that a branch or a loop computes is a tensor.
            if not (self._is_nested and type(declared) in (Symbol, Formula)):
                _check_fixed_parts(name, declared, given)
        for number, place, axis, is_stride in sources(graph.inputs):
            given = inputs[place]
            if is_stride:
                if not follows(number, self.known):
                    self.match(number, given.stride()[axis])
                continue
            actual, is_new = given if axis is None else given.shape[axis], not follows(number, self.known)
            if not self.match(number, actual):
                what = names[place] if axis is None else f"dimension {axis} of {names[place]}"
                wanted = (
                    f"of the form {number}" if is_new else f"{value_of(number, self.plain)} to fit the other inputs"
                )
                raise RuntimeError(f"{what} must be {wanted}, but is {traced_value(actual)}")

    def check_result(self, declared: Value, result: Any) -> None:
        """Refuse a result that is not as PyTorch inferred it. This makes no fact."""
        if not isinstance(result, Tensor):
            raise RuntimeError(f"its translation gave {type(result).__name__} for a tensor, a fault of gradkiln's")
        dtype, sizes = impl_of(result).storage.dtype, shape_of(result)
        if dtype is declared.dtype and sizes == declared.shape:
            return
        if len(sizes) == declared.ndim:
            self._learn_sizes(declared, result)
        shape = list(map(hint, sizes))
        expected = [value_of(size, self.plain) if follows(size, self.plain) else str(size) for size in declared.shape]
        if modes.trace and modes.trace.root.sizes.scope.data.origins and len(shape) == len(expected):
            # The hint of a size from data is a guess, which changes.
            for axis, size in enumerate(declared.shape):
                if follows(size, self.known) and (is_from_data(sizes[axis]) or self._is_from_data(size)):
                    expected[axis] = shape[axis] if self.match(size, result.shape[axis]) else str(size)
        if dtype is not declared.dtype or shape != expected:
            raise RuntimeError(
                f"its result is {dtype.name}{shape}, where PyTorch inferred {declared.dtype.name}{expected}. "
                "Either these inputs break an assumption that PyTorch made in tracing, or the fault is gradkiln's"
            )

    def _is_from_data(self, number: Number) -> bool:
        return any(comes_from_data(self.known.get(symbol)) for symbol in symbols_in(number))

    def _learn_sizes(self, declared: Value, result: Tensor) -> None:
        """Take the sizes that a result is the first to have, such as those that come from data."""
        for axis, size in enumerate(declared.shape):
            if type(size) is not int and not follows(size, self.known):
                self.match(size, result.shape[axis])


def _check_fixed_parts(name: str, declared: Value | Number | None, given: Any) -> None:
    if type(declared) is not Value:
        if isinstance(declared, Symbol | Formula) and not isinstance(given, int | float):
            raise TypeError(f"{name} must be a number, but is a {type(given).__name__}")
        if isinstance(declared, int | float) and given != declared and (given == given or declared == declared):
            raise RuntimeError(f"{name} must be {declared}, as when the model was traced, but is {traced_value(given)}")
        return
    if not isinstance(given, TensorBase):
        raise TypeError(f"{name} must be a gradkiln tensor, but is a {type(given).__module__}.{type(given).__name__}")
    dtype, shape = impl_of(given).storage.dtype, shape_of(given)
    if dtype is not declared.dtype:
        raise RuntimeError(f"{name} must have dtype {declared.dtype.name}, but has {dtype.name}")
    if shape == declared.shape:
        return
    if len(shape) != declared.ndim:
        raise RuntimeError(f"{name} must have {declared.ndim} dimensions, but has shape {list(map(hint, shape))}")
    for axis, (size, actual) in enumerate(zip(declared.shape, shape, strict=True)):
        if type(size) is int and actual != size:
            raise RuntimeError(
                f"dimension {axis} of {name} must be {size}, as when the model was traced, but is {hint(actual)}"
            )
