"""Compiles the symbolic sizes of a graph into a size program."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable

from gradkiln.ir.arena import ALIGNMENT, Stacking, segment_stackings
from gradkiln.ir.graph import Buffer, Graph
from gradkiln.ir.printer import printable
from gradkiln.ir.requirements import Requirement, bounds_from_data
from gradkiln.ir.sizes import Dim, SizeError, SizeSymbol, SymInt
from gradkiln.ir.sizes.polynomials import Atom, FloorDiv, Polynomial
from gradkiln.ir.types import MAX_BYTES, TOO_LARGE, TensorType
from gradkiln.runtime.size_program import LARGEST, Instruction, Operation, Size, SizeProgram

_FOLDS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
}
# The operations that commute, each with the operand that changes nothing, if there is one.
_NEUTRAL = {Operation.ADD: 0, Operation.MULTIPLY: 1, Operation.MINIMUM: None, Operation.MAXIMUM: None}
_TESTS = {
    "==": (Operation.REQUIRE_AT_LEAST, Operation.REQUIRE_AT_MOST),
    "!=": (Operation.REQUIRE_OTHER,),
    "<=": (Operation.REQUIRE_AT_MOST,),
    ">=": (Operation.REQUIRE_AT_LEAST,),
    "<": (Operation.REQUIRE_AT_MOST, Operation.REQUIRE_OTHER),
    ">": (Operation.REQUIRE_AT_LEAST, Operation.REQUIRE_OTHER),
}
_OVERFLOW = "the arithmetic on sizes overflows"


class SizeBuilder:
    """Builds the size program of one graph, which starts by checking its requirements. Nothing is computed twice.

    A size that depends on no symbol takes no instruction, so a graph without symbols gets an empty program. `symbols`
    has what stands for each, also for those that the graph defines. An instruction joins the last stage that it needs.
    """

    def __init__(self, graph: Graph) -> None:
        self._names = tuple(map(str, graph.symbols))
        self.symbols = {symbol: ~number for number, symbol in enumerate(graph.symbols)}
        self._is_static = not graph.all_symbols()
        self._instructions: list[Instruction] = []
        self._results: dict[Instruction, Size] = {}
        # The stage of each value.
        self._stages = [0] * len(graph.symbols)
        self._messages: dict[str, int] = {}
        self._polynomials: dict[Polynomial, Size] = {}
        for requirement in graph.all_requirements():
            self._require(requirement)
        self._define(graph)

    def within(self, body: Graph) -> SizeBuilder:
        """Return a builder of the same program that also knows the symbols which a body defines."""
        if not body.defined_symbols():
            return self
        inner = copy.copy(self)
        inner.symbols, inner._polynomials = dict(self.symbols), {}
        inner._define(body)
        return inner

    def _define(self, graph: Graph) -> None:
        """Begin a stage for each definition, with the checks of its bounds."""
        for node in graph.nodes:
            if symbol := node.defined_symbol:
                self.symbols[symbol] = self._switch_to(max(self._stages, default=0) + 1)
                for bound in bounds_from_data(symbol, node.location):
                    self._require(bound)

    def finish(self) -> SizeProgram:
        """Return the program so far."""
        return SizeProgram(self._names, tuple(self._instructions), tuple(self._messages))

    def stage_of(self, size: Size) -> int:
        """Return the stage that computes a size."""
        return self._stages[~size] if size < 0 else 0

    def instruction_of(self, size: Size) -> int:
        """Return the number of the instruction that gives a size."""
        return ~size - len(self._names)

    def _append(self, instruction: Instruction, stage: int) -> Size:
        self._instructions.append(instruction)
        self._stages.append(stage)
        return ~(len(self._stages) - 1)

    def _message(self, text: str) -> int:
        return self._messages.setdefault(text, len(self._messages))

    def _switch_to(self, stage: int) -> Size:
        return self._append(Instruction(Operation.STAGE, stage, 0, self._message(_OVERFLOW)), stage)

    def _emit(self, operation: Operation, left: Size, right: Size, message: str = _OVERFLOW) -> Size:
        if max(left, right) > LARGEST:
            raise SizeError(f"the number {max(left, right)} is too large for the arithmetic on sizes")
        instruction = Instruction(operation, left, right, self._message(message))
        if instruction not in self._results:
            stage = max(self.stage_of(left), self.stage_of(right))
            if self._stages and stage != self._stages[-1]:
                self._switch_to(stage)
            self._results[instruction] = self._append(instruction, stage)
        return self._results[instruction]

    def apply(self, operation: Operation, left: Size, right: Size) -> Size:
        """Return the result of an arithmetic operation."""
        if min(left, right) >= 0 and operation in _FOLDS:
            return _FOLDS[operation](left, right)
        if operation in _NEUTRAL:
            left, right = sorted((left, right))
            if right == _NEUTRAL[operation] or (left == right and _NEUTRAL[operation] is None):
                return left
        return self._emit(operation, left, right)

    def reduce(self, operation: Operation, sizes: Iterable[Size], empty: int = 0) -> Size:
        """Combine any number of sizes by one operation, and return `empty` for none."""
        first, *rest = list(sizes) or [empty]
        return functools.reduce(functools.partial(self.apply, operation), rest, first)

    def size(self, size: Dim) -> Size:
        """Return what stands for a size of the IR."""
        if isinstance(size, SymInt):
            return self._polynomial(size.polynomial)
        return size if size >= 0 or self._is_static else self._emit(Operation.SUBTRACT, 0, -size)

    def type(self, type: TensorType) -> TensorType:
        """Return a type whose shape holds what stands for each size."""
        return TensorType(type.dtype, tuple(map(self.size, type.shape)))

    def _polynomial(self, polynomial: Polynomial) -> Size:
        if polynomial not in self._polynomials:
            total = 0
            # With sorted terms, the program does not depend on how the polynomial was made.
            for monomial, factor in sorted(polynomial.terms.items(), key=lambda t: (t[1] < 0, list(map(str, t[0])))):
                term = self.reduce(Operation.MULTIPLY, [*map(self._atom, monomial), abs(factor)])
                total = self.apply(Operation.ADD if factor > 0 else Operation.SUBTRACT, total, term)
            self._polynomials[polynomial] = total
        return self._polynomials[polynomial]

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, SizeSymbol):
            return self.symbols[atom]
        left, right = self._polynomial(atom.left), self._polynomial(atom.right)
        if isinstance(atom, FloorDiv):
            return self.apply(Operation.DIVIDE, left, right)
        return self.apply(Operation.MINIMUM if atom.function == "min" else Operation.MAXIMUM, left, right)

    def _require(self, requirement: Requirement) -> None:
        left, relation, right, message = requirement
        if relation == "<=" and isinstance(right, int):
            right = min(right, LARGEST)
        for test in _TESTS[relation]:
            self._emit(test, self.size(left), self.size(right), printable(message))

    def limited(self, size: Dim) -> Size:
        """Return what stands for a count of bytes or of tasks. If it varies, it must not exceed `MAX_BYTES`."""
        result = self.size(size)
        if result < 0:
            self._emit(Operation.REQUIRE_AT_MOST, result, MAX_BYTES, TOO_LARGE)
        return result

    def check_buffers(self, graph: Graph) -> None:
        """Require that each buffer of a graph has a possible size."""
        values = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)) if self.symbols else ()
        for value in values:
            if value.buffer and (nbytes := self.limited(value.buffer.nbytes)) < 0:
                self._emit(Operation.REQUIRE_AT_LEAST, nbytes, 0, "a tensor has a negative size")

    def aligned(self, nbytes: Size) -> Size:
        """Return the room that so many bytes take in the arena."""
        padded = self.apply(Operation.ADD, nbytes, ALIGNMENT - 1)
        return self.apply(Operation.MULTIPLY, self.apply(Operation.DIVIDE, padded, ALIGNMENT), ALIGNMENT)


def _lay_out(stacking: Stacking, sizes: SizeBuilder) -> tuple[dict[Buffer, Size], Size]:
    offsets: dict[Buffer, Size] = {}
    ends: dict[Buffer, Size] = {}
    for buffer, beneath in stacking.items():
        offsets[buffer] = sizes.reduce(Operation.MAXIMUM, sorted({ends[lower] for lower in beneath}))
        ends[buffer] = sizes.apply(Operation.ADD, offsets[buffer], sizes.aligned(sizes.size(buffer.nbytes)))
    covered = {lower for beneath in stacking.values() for lower in beneath}
    return offsets, sizes.reduce(Operation.MAXIMUM, sorted({ends[top] for top in stacking if top not in covered}))


def lay_out_arena(graph: Graph, sizes: SizeBuilder) -> list[tuple[dict[Buffer, Size], Size]]:
    """Return, for each segment of a planned graph, the offset of each temporary and the bytes of them all."""
    if sizes.symbols:
        return [_lay_out(stacking, sizes) for stacking in segment_stackings(graph)]
    buffers = (value.buffer for node in graph.nodes for value in node.outputs)
    return [({b: b.offset for b in buffers if b and b.offset is not None}, graph.arena_bytes())]
