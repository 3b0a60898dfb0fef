"""Records a plain graph as IR, and keeps the conditions under which that serves other values of its symbols."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.cache import counters
from gradkiln._capture.recording.scalars.scalar import SymbolicScalar
from gradkiln._capture.recording.sizes import exactly
from gradkiln._capture.recording.trace import Trace
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import switched
from gradkiln._core.tensors import as_dim, impl_of, new_tensor
from gradkiln._ops.random import default_generator
from gradkiln._pytorch import graph as plain
from gradkiln._pytorch.evaluation import evaluate
from gradkiln._pytorch.formulas import value_of
from gradkiln._tensor import Tensor
from gradkiln.ir.graph import Graph, Value
from gradkiln.ir.layout import Layout, dense, is_permutation, may_repeat, memory_order, same_shape
from gradkiln.ir.ops import OPS
from gradkiln.ir.ops.movement import separate_parts
from gradkiln.ir.sizes import UNBOUNDED, SizeSymbol, at_hints, holds, refined
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_polynomial
from gradkiln.ir.types import F64, I64, Array, DType, TensorType, convert_scalar
from gradkiln.runtime.storage import CPU, array_at

_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
# The least and the greatest value that PyTorch has proved for an integer symbol.
Bounds = tuple[int, int]


class Numbers(NamedTuple):
    """What a program needs of a call's symbols: the values of its own, and the bytes of its scalar inputs."""

    sizes: tuple[int, ...]
    scalars: bytes


class _ByName(dict[Any, int]):
    """The values of symbols, whatever bounds they had when a fact was noted."""

    def __missing__(self, symbol: SizeSymbol) -> int:
        return self[symbol.name]


def _memory_type(dtype: DType, layout: Layout) -> TensorType:
    """Return the type of the memory from a layout's start to its last element."""
    end = layout.span()[1]
    return TensorType(dtype, layout.permuted(memory_order(layout)).shape if is_permutation(layout, end) else (end,))


class _SeededTrace(Trace):
    """Draws its random numbers from a `seed` that each call gives, and so leaves gradkiln's generator alone."""

    def __init__(self) -> None:
        super().__init__()
        self.seed: Value | None = None
        self._state = default_generator()._state
        self._own_state: TensorImpl | None = None

    def inside(self, tensor: Tensor) -> TensorImpl:
        if tensor is not self._state:
            return super().inside(tensor)
        if self._own_state is None:
            self.seed = self.graph.add_input(TensorType(I64, (2,)), "seed")
            self._own_state = TensorImpl.new_base(self.storage(self.seed), dense((2,)), self)
            # It is older than any branch or loop that is the first to draw.
            self._own_state.storage.body = None
        return self._own_state


class Recording:
    """A trace of `source`, whose inputs are symbols and then tensors, at some `values` of the symbols.

    Without `bounds` they are all fixed. The tensors at the addresses in `frozen` become constants. The inputs of
    `graph` are the tensors whose numbers are in `tensors`, then any seed, and then the scalars.
    """

    def __init__(
        self,
        source: plain.Graph,
        names: Sequence[str],
        values: Sequence[Any],
        bounds: Sequence[Bounds] | None,
        frozen: Mapping[int, int],
    ) -> None:
        counters.traces += 1
        self._trace = trace = _SeededTrace()
        self._symbols: dict[plain.Symbol, Any] = {}
        # What each call gives, by its place among the values: fixed, as a size with a sign, or as another number.
        self._fixed: dict[int, object] = {}
        self._sizes: dict[int, tuple[SizeSymbol, int]] = {}
        self._scalars: dict[int, SymbolicScalar] = {}
        self._inputs: dict[int, tuple[Value, Any]] = {}
        with switched(grad_enabled=False, inference=False, device=CPU):
            outputs = trace.run(self._record, (source, names, values, bounds, frozen), {})
        self.graph: Graph = trace.finish(outputs)
        self.graph.writes = {
            value: storage.value for value, storage in self._inputs.values() if storage.value is not value
        }
        trace.settle()
        needed = self.graph.without_dead_code()
        used = {*needed.results(), *needed.writes, *(value for node in needed.nodes for value in node.inputs)}
        self.tensors = [number for number, (value, _) in self._inputs.items() if value in used]
        # The number of draws from PyTorch's generator must not depend on which results are needed.
        self.is_random = trace.seed is not None
        tensors = [self._inputs[number][0] for number in self.tensors]
        needed.inputs = [*tensors, *filter(None, [trace.seed]), *trace.scalars.inputs.values()]
        self.graph = needed
        self._layout = struct.Struct(
            "".join("d" if v.type.dtype is F64 else "q" for v in trace.scalars.inputs.values())
        )

    def _declare(self, place: int, name: str, value: Any, bounds: Bounds | None) -> Any:
        """Return what stands for a symbol in the trace."""
        scalars, scope = self._trace.scalars, self._trace.sizes.scope
        if bounds is None or type(value) is bool:
            self._fixed[place] = exactly(value)
            return value
        if type(value) is not int or abs(value) > UNBOUNDED:
            self._scalars[place] = SymbolicScalar(scalars, value, name)
            return self._scalars[place]
        lowest, highest = max(bounds[0], 0), min(bounds[1], UNBOUNDED)
        if not lowest <= value <= highest or lowest == highest:
            lowest, highest = 0, UNBOUNDED
        sign = -1 if value < 0 else 1
        size = scope.declare(name, abs(value), lowest, highest)
        self._sizes[place] = scope.declared[-1], sign
        return scalars.for_user((sign * size,))[0]

    def _layout_of(self, declared: plain.Value) -> Layout:
        def dims(numbers: Sequence[plain.Number]) -> tuple[int, ...]:
            return tuple(as_dim(value_of(number, self._symbols)) for number in numbers)

        # Strides, and the span of memory, are polynomials only while it is known which axes are empty.
        for size in dims(declared.shape):
            holds(size > 0)
        layout = refined(Layout(dims(declared.shape), dims(declared.strides)))
        return dense(layout.shape) if layout.is_empty else layout

    def _input(self, number: int, declared: plain.Value, name: str, frozen_at: int | None) -> Tensor:
        trace, layout = self._trace, self._layout_of(declared)
        type = _memory_type(declared.dtype, layout)
        if frozen_at is None:
            storage = trace.storage(trace.graph.add_input(type, name))
            self._inputs[number] = storage.value, storage
        else:
            array: Array = array_at(frozen_at, type)
            storage = trace.storage(trace.emit(OPS["constant"], (), {"type": type, "value": array})[0])
            storage.value.name = name
        return new_tensor(TensorImpl.new_base(storage, layout, trace))

    def _output(self, declared: plain.Value, tensor: Tensor) -> Value:
        """Return the memory of a result, laid out as PyTorch has it."""
        trace, layout = self._trace, self._layout_of(declared)
        value = trace.read(tensor)
        shape = impl_of(tensor).layout.shape
        if not same_shape(shape, layout.shape):
            raise NotImplementedError(f"a result of shape {list(shape)}, where PyTorch has {list(layout.shape)}")
        layout = refined(layout)
        type = _memory_type(declared.dtype, layout)
        if may_repeat(at_hints(layout)) or not is_permutation(layout, type.numel):
            (memory,) = trace.emit(OPS["full"], (), {"type": type, "value": convert_scalar(0, type.dtype)})
            once = layout.without_repeats()
            (value,) = trace.emit(OPS["view"], [value], {"layout": dense(layout.shape)._replace(shape=once.shape)})
            # Strides may also make elements overlap, which one write cannot serve.
            for place, part in separate_parts(once):
                (elements,) = trace.emit(OPS["view"], [value], {"layout": part})
                (memory,) = trace.emit(OPS["update"], [memory, elements], {"layout": place})
            return memory
        order = memory_order(layout)
        if order == sorted(order):
            return value
        return trace.emit(OPS["view"], [value], {"layout": dense(layout.shape).permuted(order)})[0]

    def _record(
        self,
        source: plain.Graph,
        names: Sequence[str],
        values: Sequence[Any],
        bounds: Sequence[Bounds] | None,
        frozen: Mapping[int, int],
    ) -> list[Value]:
        declared: Sequence[Any] = source.inputs
        for place, value in enumerate(values):
            # A guard may since have made it a number, or another symbol.
            if type(symbol := declared[place]) is plain.Symbol and symbol not in self._symbols:
                self._symbols[symbol] = self._declare(place, symbol.name, value, bounds[place] if bounds else None)
        numbers = [value_of(number, self._symbols) for number in declared[: len(values)]]
        pairs = enumerate(zip(declared[len(values) :], names, strict=True))
        tensors = [self._input(number, value, name, frozen.get(number)) for number, (value, name) in pairs]
        results = evaluate(source, [*numbers, *tensors])
        return [self._output(value, result) for value, result in zip(source.outputs, results, strict=True)]

    def numbers(self, values: Sequence[Any]) -> Numbers | None:
        """Return what the program needs for some values of the symbols, or None if they do not fit it."""
        scope, sizes = self._trace.sizes.scope, _ByName()
        if any(exactly(values[place]) != fixed for place, fixed in self._fixed.items()):
            return None
        for place, (symbol, sign) in self._sizes.items():
            sizes[symbol.name] = sign * values[place]
            if not symbol.lowest <= sizes[symbol.name] <= symbol.highest:
                return None
        for name, definition in scope.derived.items():
            sizes[name] = definition.evaluate(sizes)
        if not all(_RELATIONS[f.relation](f.left.evaluate(sizes), f.right.evaluate(sizes)) for f in scope.facts):
            return None
        try:
            scalars = self._scalar_inputs(values, sizes)
        except (ArithmeticError, ValueError, RuntimeError, struct.error):
            # A trace at these values will raise that, in the right order.
            return None
        return None if scalars is None else Numbers(tuple(sizes[symbol.name] for symbol in self.graph.symbols), scalars)

    def _scalar_inputs(self, values: Sequence[Any], sizes: _ByName) -> bytes | None:
        """Repeat the trace's arithmetic on numbers. Return None if anything that it decided comes out otherwise."""
        scalars = self._trace.scalars
        known = {id(scalar): values[place] for place, scalar in self._scalars.items()}

        def current(operand: Any) -> Any:
            if type(operand) is not SymbolicScalar:
                return operand
            if id(operand) in known:
                return known[id(operand)]
            assert operand.dim is not None
            size: Polynomial = as_polynomial(operand.dim)
            return size.evaluate(sizes)

        for step in scalars.steps.values():
            result = step.function(*map(current, step.operands))
            if type(step.result) is SymbolicScalar:
                known[id(step.result)] = result
            elif exactly(result) != exactly(step.result):
                return None
        return self._layout.pack(*(known[key] for key in scalars.inputs))
