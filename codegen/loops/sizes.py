"""Compiles the symbolic sizes of a graph into a size program."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

from gradkiln.ir.arena import ALIGNMENT, stacking_of
from gradkiln.ir.graph import Buffer, Graph
from gradkiln.ir.printer import printable
from gradkiln.ir.requirements import Requirement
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

    A size that depends on no symbol takes no instruction, so a graph without symbols gets an empty program.
    """

    def __init__(self, graph: Graph) -> None:
        self._symbols = graph.symbols
        self._numbers = {symbol: number for number, symbol in enumerate(graph.symbols)}
        self._instructions: dict[Instruction, Size] = {}
        self._messages: dict[str, int] = {}
        self._polynomials: dict[Polynomial, Size] = {}
        for requirement in graph.all_requirements():
            self._require(requirement)

    def finish(self) -> SizeProgram:
        """Return the program so far."""
        return SizeProgram(tuple(map(str, self._symbols)), tuple(self._instructions), tuple(self._messages))

    def _emit(self, operation: Operation, left: Size, right: Size, message: str = _OVERFLOW) -> Size:
        if max(left, right) > LARGEST:
            raise SizeError(f"the number {max(left, right)} is too large for the arithmetic on sizes")
        instruction = Instruction(operation, left, right, self._messages.setdefault(message, len(self._messages)))
        return self._instructions.setdefault(instruction, ~(len(self._symbols) + len(self._instructions)))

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
        return size if size >= 0 or not self._symbols else self._emit(Operation.SUBTRACT, 0, -size)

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
            return ~self._numbers[atom]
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

    def check_buffer(self, buffer: Buffer) -> None:
        """Require that a buffer has a possible size."""
        if (nbytes := self.limited(buffer.nbytes)) < 0:
            self._emit(Operation.REQUIRE_AT_LEAST, nbytes, 0, "a tensor has a negative size")


def _room(sizes: SizeBuilder, buffer: Buffer) -> Size:
    """Return the bytes that a temporary takes in the arena."""
    padded = sizes.apply(Operation.ADD, sizes.size(buffer.nbytes), ALIGNMENT - 1)
    return sizes.apply(Operation.MULTIPLY, sizes.apply(Operation.DIVIDE, padded, ALIGNMENT), ALIGNMENT)


def lay_out_arena(graph: Graph, sizes: SizeBuilder) -> tuple[dict[Buffer, Size], Size]:
    """Return the offset of each temporary of a planned graph, and the bytes of the arena."""
    if not graph.symbols:
        buffers = (value.buffer for node in graph.nodes for value in node.outputs)
        return {b: b.offset for b in buffers if b and b.offset is not None}, graph.arena_bytes()
    stacking = stacking_of(graph)
    offsets: dict[Buffer, Size] = {}
    ends: dict[Buffer, Size] = {}
    for buffer, beneath in stacking.items():
        offsets[buffer] = sizes.reduce(Operation.MAXIMUM, sorted({ends[lower] for lower in beneath}))
        ends[buffer] = sizes.apply(Operation.ADD, offsets[buffer], _room(sizes, buffer))
    covered = {lower for beneath in stacking.values() for lower in beneath}
    return offsets, sizes.reduce(Operation.MAXIMUM, sorted({ends[top] for top in stacking if top not in covered}))
