"""The symbolic scalars of one trace, and the steps by which it came to them and to what it knows of them."""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from gradkiln._capture.recording.dynamism import Part
from gradkiln._capture.recording.scalars import formulas, from_data
from gradkiln._capture.recording.scalars.integers import COMPARISONS, LARGEST_I64, may_overflow, on_sizes
from gradkiln._capture.recording.scalars.scalar import (
    Formula,
    SymbolicScalar,
    can_be_symbolic,
    is_number,
    is_real,
    value_of,
)
from gradkiln._capture.recording.sizes import Origin, SymbolicSizes, exactly
from gradkiln._core.data_sizes import size_from
from gradkiln._core.modes import modes
from gradkiln.ir.graph import Graph, Location, Value
from gradkiln.ir.sizes import UNBOUNDED, Dim, SymInt, deciding, hint, holds, is_symbolic, refined
from gradkiln.ir.sizes.polynomials import Polynomial
from gradkiln.ir.sizes.symbolic import as_polynomial, size_of, symbols_of
from gradkiln.ir.types import F64, I64, DType, Shape, TensorType, convert_scalar

# A line that learns more than this of some sizes is in a loop over them. Each fact takes the prover longer.
_MOST_FACTS_OF_A_LINE = 32
_DECIDE_IN_GRAPH = "use the size in ops on tensors, and branch on a tensor, as in cond(mask.any(), ...) or where()"


class Step(NamedTuple):
    """A call that gave `result`. Its `operands` are earlier numbers, watched objects or constants."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    result: Any
    subject: str
    # The user's line, if the result is plain, so that the trace depends on it.
    where: Location | None

    @property
    def reads_state(self) -> bool:
        """Whether it takes a number from an object, and so rests on no other step."""
        return SymbolicScalar not in map(type, self.operands)

    @property
    def is_pin(self) -> bool:
        """Whether it fixes the value of its operand."""
        return self.function is _identity


def _identity(value: Any) -> Any:
    return value


def _length(group: dict[str, Any], key: str) -> str:
    """Return the length of a tuple as text, which is guarded and not symbolic."""
    return str(tuple.__len__(dict.__getitem__(group, key)))


def _element(group: dict[str, Any], key: str, index: int) -> Any:
    return dict.__getitem__(group, key)[index]


def _as_integer(number: Any, dtype: DType) -> int:
    return int(convert_scalar(number, dtype))


class SymbolicScalars:
    """`locate` gives the user's line. `setting_path` is that of `Trace`.

    An export clears `has_python`. A step on sizes that its graph could not compute then fixes those sizes.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: SymbolicSizes,
        locate: Callable[[], Location | None],
        setting_path: Callable[[dict[str, Any], str, Any], str | None],
    ) -> None:
        self.sizes = sizes
        self._locate = locate
        self._setting_path = setting_path
        self._graph = graph
        self._by_size: dict[Polynomial, SymbolicScalar] = {}
        self._facts_by_line: Counter[Location | None] = Counter()
        self.steps: dict[tuple[Any, ...], Step] = {}
        # By the `id` of a scalar, the input of the graph that each call fills with it.
        self.inputs: dict[int, Value] = {}
        self.has_python = True
        # Whether the code that is running only writes output. That happens in no later call, so it fixes nothing.
        self.is_muted: Callable[[], bool] = bool

    @property
    def exist(self) -> bool:
        """Whether the trace has any symbol or symbolic scalar."""
        return bool(self.steps) or self.can_be_avoided

    @property
    def can_be_avoided(self) -> bool:
        """Whether it has any that a trace at fixed sizes would not. An optimizer's settings are always symbolic."""
        return bool(self.sizes.numbers or self.sizes.scope.has_symbols)

    # Where scalars come from.

    def varies(self, value: Any, path: str) -> bool:
        """Note what a call has at a place among its arguments, and return whether that is to be symbolic."""
        return is_real(value) and self.sizes.number_varies(path, value)

    def setting(self, group: dict[str, Any], key: str, value: Any) -> Any:
        """Return an entry of a group, as a symbolic scalar or a tuple of them if the caller's group holds it."""
        subject = self._setting_path(group, key, value)
        if subject is None:
            return value
        if type(value) is tuple and all(map(can_be_symbolic, value)):
            self._step(_length, (group, key), str(len(value)), subject)
            return tuple(self._step(_element, (group, key, i), item, f"{subject}[{i}]") for i, item in enumerate(value))
        return self._step(dict.__getitem__, (group, key), value, subject) if can_be_symbolic(value) else value

    def argument(self, value: Any, path: str) -> Any:
        """Return an argument of the call, as a symbolic scalar if it is a number that varies."""
        return self._declared(SymbolicScalar(self, value, path)) if self.varies(value, path) else value

    def entry(self, getter: Callable[[Any, Any], Any], container: Any, key: Any, path: str, *, is_counter: bool) -> Any:
        """Return a number in a container, as a symbolic scalar if it varies. A counter always does, and is no size."""
        value = getter(container, key)
        if known := self.steps.get(_key(getter, (container, key))):
            return known.result
        if not (self.has_python and is_real(value) and self.sizes.number_varies(path, value, is_counter=is_counter)):
            return value
        scalar = self._step(getter, (container, key), value, path)
        return scalar if is_counter else self._declared(scalar)

    def _declared(self, scalar: SymbolicScalar) -> SymbolicScalar:
        """Make an integer from outside a symbol, so that it can serve as a size."""
        value, path = scalar.value, scalar.subject
        if type(value) in (int, np.int64) and abs(int(value)) <= UNBOUNDED:
            origin = Origin(f"-{path}" if value < 0 else path, scalar, Part.NUMBER, is_negated=bool(value < 0))
            size = self.sizes.declare(origin, abs(int(value)))
            scalar.dim = -size if value < 0 else size
        return scalar

    # Sizes.

    def for_user(self, sizes: Shape) -> Shape:
        """Return sizes as users get them: a symbolic one behaves as an `int` does, and guards what is learnt of it."""
        return tuple(map(self._of_size, sizes)) if self.sizes.scope.has_symbols else sizes

    def _of_size(self, size: Dim) -> Any:
        size = refined(size)
        if not is_symbolic(size):
            return size
        polynomial = as_polynomial(size)
        if polynomial not in self._by_size:
            origin = self.sizes.origins.get(min(symbol.name for symbol in polynomial.symbols))
            unnamed = "a size from data" if polynomial.is_from_data else "a size"
            self._by_size[polynomial] = SymbolicScalar(self, hint(size), origin.label if origin else unnamed, size)
        return self._by_size[polynomial]

    def size_of(self, number: Any) -> Dim | None:
        """Return the size that a symbolic scalar or a `SymInt` is, or None for any other number."""
        if type(number) is SymbolicScalar and number.dim is not None:
            is_ours = number.scalars is self or self.sizes.scope.owns(as_polynomial(number.dim))
            return refined(number.dim) if is_ours else None
        return cast(Dim, refined(number)) if type(number) is SymInt else None

    def final_size(self, scalar: SymbolicScalar) -> Dim:
        """Return the size that a scalar is, in the symbols that the trace has ended with."""
        assert scalar.dim is not None
        with self.sizes.scope:
            return refined(scalar.dim)

    # Arithmetic.

    def _step(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any, subject: str) -> Any:
        key = _key(function, operands)
        if key not in self.steps:
            is_varying = is_real(result) and function is not _identity
            outcome = SymbolicScalar(self, result, subject) if is_varying else result
            self.steps[key] = Step(function, operands, outcome, subject, None if is_varying else self._locate())
        return self.steps[key].result

    def _own(self, operand: Any) -> Any:
        """Return an operand as a scalar of this trace, or as a plain number if it is known not to vary."""
        size = self.size_of(operand)
        if type(operand) is SymbolicScalar and operand.scalars is self:
            return operand.value if type(size) is int else operand
        return value_of(operand) if size is None else self._of_size(size)

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of a pure function: symbolic if it is a number, and otherwise guarded."""
        if modes.trace is None:
            return function(*map(value_of, operands))
        if (running := modes.trace.root.scalars) is not self:
            return running.apply(function, *operands)
        if self.sizes.scope.data.origins:
            # What such a size was expected to be is of no use, even once it has been required to equal another.
            sizes = [self.size_of(x) if type(x) is SymInt or from_data.comes_from_data(x) else None for x in operands]
            operands = tuple(
                x if size is None else self._of_size(size) for x, size in zip(operands, sizes, strict=True)
            )
            if any(map(from_data.comes_from_data, operands)):
                return self._apply_to_data(function, operands)
        operands = tuple(map(self._own, operands))
        if SymbolicScalar not in map(type, operands) or self.is_muted():
            return function(*map(value_of, operands))
        try:
            result = function(*map(value_of, operands))
        except Exception:
            # The traced code may catch it, and so has learnt something.
            self.pin(operands)
            raise
        if function in (int, float) and type(operands[0].value) is function:
            return operands[0]
        facts = len(self.sizes.scope.facts)
        known = self._known_from_sizes(function, operands, result)
        if self.has_python and len(self.sizes.scope.facts) > facts:
            self._limit_facts(operands)
        return self._computed(function, operands, result) if known is None else known

    def _apply_to_data(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Return the result of a function of sizes from data, which no step can be."""
        first = next(filter(from_data.comes_from_data, operands))
        if self.is_muted() and function is _identity:
            return self.shown(first)
        if function is bool:
            function, operands = operator.ne, (first, 0)
        sizes = [_as_size(operand) for operand in operands]
        are_sizes = all(size is not None for size in sizes)
        if function is float and first.formula:
            return first
        # An op's own question is assumed and checked.
        with deciding(_DECIDE_IN_GRAPH) if from_data.is_asked_by_user() else contextlib.nullcontext():
            if function in COMPARISONS:
                # A call refuses sizes that overflow.
                answer = formulas.decided(function, *(formulas.bounds_of(x, LARGEST_I64) for x in operands))
                if answer is None:
                    answer = holds(function(*sizes)) if are_sizes else formulas.compared(function, *operands)
                if answer is not None:
                    return answer
            elif function is _identity and are_sizes:
                return operator.index(first.dim)
        size = on_sizes(function, cast("list[Dim]", sizes)) if are_sizes else None
        if size is None and len(operands) == 1:
            size = formulas.rounded(function, first)
        if size is not None:
            return self._of_size(size)
        is_lowered = (function, len(operands)) in formulas.GRAPH_OPS
        if not is_lowered or (from_data.has_integer_result(function, operands) and function not in from_data.ROUNDINGS):
            self.sizes.scope.data.refuse(
                f"a number that follows from {first.subject} is not known while compiling; {_DECIDE_IN_GRAPH}"
            )
        result = SymbolicScalar(self, 1.0, first.subject)
        result.formula = Formula(function, operands, 1 + sum(map(formulas.length_of, operands)))
        from_data.check_defined(result)
        if function in from_data.ROUNDINGS:
            return self._of_size(size_from(from_data.in_graph(result), "a rounded number"))
        return result

    def shown(self, scalar: SymbolicScalar) -> Any:
        """Return a plain value to make text of. Output and gradkiln's messages show a size from data by its name."""
        if modes.trace is None or not from_data.comes_from_data(scalar):
            return self.pin(scalar)
        if from_data.is_asked_by_user() and not self.is_muted():
            return self.pin(scalar)
        unknown = from_data.Unknown()
        unknown.text = "<a number from data>" if scalar.dim is None else str(scalar.dim)
        return unknown

    def _limit_facts(self, operands: tuple[Any, ...]) -> None:
        """Count a question that took a fact. Fix the symbols that one line keeps asking about, as `range` would."""
        line = self.sizes.scope.facts[-1].where
        self._facts_by_line[line] += 1
        if self._facts_by_line[line] > _MOST_FACTS_OF_A_LINE:
            symbols = symbols_of(refined(tuple(formulas.sizes_in(operands))))
            for symbol in sorted(symbols, key=operator.attrgetter("name")):
                operator.index(size_of(symbol))

    def _known_from_sizes(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
        """Return a result that is a size, or that bounds and facts about sizes settle. Otherwise return None."""
        if function is bool:
            function, operands = operator.ne, (operands[0], 0)
        if function in COMPARISONS:
            return result if self._settles(function, *operands) else None
        if function is _identity and operands[0].dim is not None:
            operator.index(operands[0].dim)
            return result
        if type(result) not in (int, np.int64):
            return None
        sizes = [_as_size(operand) for operand in operands]
        is_mixed_choice = function in (min, max) and type(value_of(operands[0])) is not type(value_of(operands[-1]))
        if all(size is not None for size in sizes) and not is_mixed_choice:
            size = on_sizes(function, cast("list[Dim]", sizes))
        else:
            size = formulas.rounded(function, operands[0]) if len(operands) == 1 else None
        if size is None or type(result) is int:
            return None if size is None else self._of_size(size)
        # Each call makes NumPy's integer again, for its type, and checks that it has not wrapped around.
        scalar = self._step(function, operands, result, _subject(operands))
        scalar.dim = size
        if self.has_python and may_overflow(size):
            self._step(operator.eq, (scalar, self._of_size(size)), np.True_, scalar.subject)
        return scalar

    def _settles(self, comparison: Callable[..., Any], left: Any, right: Any) -> bool:
        """Return whether a comparison gives the same in every call, after noting any fact that this takes."""
        a, b = _as_size(left), _as_size(right)
        if a is not None and b is not None and max(abs(hint(a)), abs(hint(b))) < LARGEST_I64:
            holds(comparison(a, b))
            return True
        # An export refuses sizes that overflow.
        largest = math.inf if self.has_python else LARGEST_I64
        bounds = (formulas.bounds_of(operand, largest) for operand in (left, right))
        if formulas.decided(comparison, *bounds) is not None:
            return True
        is_huge = any(abs(value_of(operand)) >= LARGEST_I64 for operand in (left, right))
        return not is_huge and formulas.compared(comparison, left, right) is not None

    def _computed(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any) -> Any:
        """Return the result of a new step, or else of fixing the sizes that an export cannot take the step on."""
        formula = formulas.formula_of(function, operands) if can_be_symbolic(result) else None
        if not self.has_python:
            is_of_sizes = all(formulas.depends_only_on_sizes(x) for x in operands if type(x) is SymbolicScalar)
            if is_of_sizes and not (formula and formulas.is_defined(formula)):
                _fix(operands)
                return result
            is_lowered = (function, len(operands)) in formulas.GRAPH_OPS and can_be_symbolic(result)
            if not (is_lowered or function in COMPARISONS):
                _fix(operands)
        scalar = self._step(function, operands, result, _subject(operands))
        if formula:
            scalar.formula = formula
        return scalar

    def pin(self, value: Any) -> Any:
        """Return a plain value, on which the trace then depends."""
        if type(value) is tuple:
            return tuple(map(self.pin, value))
        return self.apply(_identity, value) if type(value) in (SymbolicScalar, SymInt) else value

    # What the graph is given.

    def settled(self, value: Any) -> Any:
        """Return a size, or nested tuples, in the symbols as they now are, with no symbolic scalar left in it."""
        if issubclass(type(value), tuple):
            return getattr(value, "_make", tuple)(map(self.settled, value))
        if type(value) is SymbolicScalar and self.size_of(value) is None:
            return self.pin(value)
        return self.size_of(value) if type(value) in (SymbolicScalar, SymInt) else value

    def input_for(self, number: Any, dtype: DType) -> Value | None:
        """Return the input that each call fills with a symbolic scalar: a float64, or an int64 that `dtype` holds.

        Return None for any other number, and for a size that the program can compute itself.
        """
        if type(number) is not SymbolicScalar or number.scalars is not self:
            return None
        if from_data.comes_from_data(number):
            return None if number.formula is None else cast(Value, from_data.in_graph(number).data)
        if number.dim is not None and not (self.has_python and may_overflow(number.dim)):
            return None
        if not (dtype.is_floating_point or self.has_python):
            return None
        name = number.subject.rpartition("['")[2].partition("'")[0]
        if not dtype.is_floating_point:
            number = self.apply(_as_integer, number, dtype)
        elif number.dim is not None:
            number = self.apply(float, number)
        if id(number) not in self.inputs:
            type_ = TensorType(F64 if dtype.is_floating_point else I64, ())
            self.inputs[id(number)] = self._graph.add_input(type_, name)
        return self.inputs[id(number)]


def _key(function: Callable[..., Any], operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return function, tuple((type(x), exactly(x) if is_number(x) or type(x) is str else id(x)) for x in operands)


def _subject(operands: tuple[Any, ...]) -> str:
    return next(operand.subject for operand in operands if type(operand) is SymbolicScalar)


def _as_size(operand: Any) -> Dim | None:
    if type(operand) is SymbolicScalar:
        return refined(operand.dim)
    return int(operand) if issubclass(type(operand), int | np.integer) else None


def _fix(operands: tuple[Any, ...]) -> None:
    for size in formulas.sizes_in(operands):
        operator.index(size)
