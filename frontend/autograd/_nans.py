"""Follows NaNs and infinities from the op that makes them.

A function of the API may compute a NaN and then select it away, so a NaN is an error only once a tensor holds it.
For `detect_anomaly` the program may do the same, and a NaN is an error only once it has gone through a backward pass.
A NaN in a gradient that the user gets is an error wherever it came from.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gradkiln._capture.compiled import CompiledGraph
from gradkiln._core.frames import Locator, user_location
from gradkiln._core.source_lines import source_of
from gradkiln.ir.graph import Graph, Location, Node, Value, described
from gradkiln.ir.interpreter import Interpreter, evaluate
from gradkiln.ir.nesting import Level, Trip, bodies_of, during
from gradkiln.ir.op import Op
from gradkiln.ir.sizes import Bindings, value_at
from gradkiln.ir.specialisation import bindings_of, specialise_if_known
from gradkiln.ir.types import Array, TensorType, dtype_of
from gradkiln.passes.control.bodies import with_bodies
from gradkiln.passes.inline import inline
from gradkiln.runtime import signals
from gradkiln.runtime.storage import Storage, array_at

_MOST_REMEMBERED, _MOST_ORIGINS = 4096, 3


class NanError(FloatingPointError, RuntimeError):
    """The search has found a NaN. PyTorch's raises `RuntimeError`."""


class _Marks(NamedTuple):
    """The report of the op that made an array's NaNs, if one did, and where its infinities come from."""

    nan: str = ""
    infinities: tuple[str, ...] = ()
    # Whether the NaNs have been through an op of a backward pass.
    backward: bool = False


def _gravest(marks: Sequence[_Marks]) -> _Marks:
    """Return the first of those whose NaNs have come furthest."""
    return max(marks, key=lambda own: (own.backward, bool(own.nan)), default=_Marks())


def _joined(*marks: _Marks) -> _Marks:
    """Return the marks of an array that holds the elements of several."""
    origins = dict.fromkeys(origin for own in marks for origin in own.infinities)
    return _gravest(marks)._replace(infinities=tuple(origins)[:_MOST_ORIGINS])


def _is_finite(array: Array) -> bool:
    return not dtype_of(array.dtype).is_floating_point or bool(np.isfinite(array).all())


def _summary(array: Array) -> str:
    type, wide = TensorType(dtype_of(array.dtype), array.shape), array.astype(np.float64)
    finite = wide[np.isfinite(wide)]
    counts = {"zero": finite == 0, "+inf": wide == np.inf, "-inf": wide == -np.inf, "NaN": np.isnan(wide)}
    parts = [f"from {finite.min() + 0:.4g} to {finite.max() + 0:.4g}"] if finite.size else []
    return f"{type}, " + ", ".join(parts + [f"{mask.sum()} {name}" for name, mask in counts.items() if mask.any()])


class Watch:
    """One search for NaNs. Implements `NanWatch`."""

    def __init__(self, *, forward: bool) -> None:
        self.forward = forward
        self.locator = Locator(lambda module: type(module).__name__)
        # By the addresses of arrays that are not finite, the newest last.
        self._marks: dict[tuple[int, int], tuple[_Marks, weakref.ref[Array]]] = {}

    def _mark(self, array: Array, marks: _Marks) -> None:
        self._marks.pop(span := byte_bounds(array), None)
        while isinstance(array.base, np.ndarray):
            array = array.base
        self._marks[span] = marks, weakref.ref(array)
        if len(self._marks) > _MOST_REMEMBERED:
            del self._marks[next(iter(self._marks))]

    def _marks_of(self, array: Array) -> _Marks:
        if _is_finite(array):
            return _Marks()
        start, end = byte_bounds(array)
        for (a, b), (marks, owner) in reversed(self._marks.items()):
            if a < end and start < b:
                # Once the array is freed, a NaN at its address is another's.
                is_same = owner() is not None and np.isnan(array).any()
                infinities = marks.infinities if np.isinf(array).any() else ()
                return marks._replace(infinities=infinities) if is_same else _Marks(infinities=infinities)
        return _Marks()

    def _report(
        self,
        op: Op,
        location: Location | None,
        operands: Sequence[Array],
        origins: Sequence[str],
        trips: Sequence[Trip],
    ) -> str:
        is_given = any(np.isnan(operand).any() for operand in operands)
        what = "was given a NaN, which came from the data or from a constant" if is_given else "made a NaN"
        lines = [f"{described(op.name, location)} {what}", *filter(None, [f"    {source_of(location)}".rstrip()])]
        lines += [f"  It was in {trip}." for trip in reversed(trips)]
        if location and location.gradient_of:
            forward = "that is the forward line" if location.file else "its forward op ran before the search began"
            forward = "the last line is your code within it" if location.is_users_backward else forward
            lines.append(f"  This is in the backward pass; {forward}.")
        lines += [f"  operand {number}: {_summary(operand)}" for number, operand in enumerate(operands)]
        return "\n".join(lines + [f"  An infinity among them {origin}." for origin in origins])

    def _note(
        self,
        op: Op,
        location: Location | None,
        operands: Sequence[Array],
        results: Sequence[Array],
        adds: bool,
        trips: Sequence[Trip],
    ) -> None:
        here, marks = described(op.name, location) + during(trips), list(map(self._marks_of, operands))
        origins = [
            origin
            for operand, own in zip(operands, marks, strict=True)
            if np.isinf(operand).any()
            for origin in own.infinities or [f"was already in an operand of {here}"]
        ]
        origins = list(dict.fromkeys(origins))[:_MOST_ORIGINS]
        nan, _, backward = _gravest(marks)
        # A NaN with which the user marks missing data may pass through an op that only moves elements.
        computes = operands and (adds or not op.only_moves)
        in_backward = bool(location and location.gradient_of)
        if nan and in_backward and not backward:
            nan += f"\n  It enters the backward pass by {here}."
        if computes and not nan and any(np.isnan(result).any() for result in results):
            nan = self._report(op, location, operands, origins, trips)
        made = _Marks(nan, tuple(origins) or (f"first arose in {here}",), bool(nan) and (backward or in_backward))
        for result in results:
            self._mark(result, made)

    def _applied(
        self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any], node: Node | None, trips: Sequence[Trip] = ()
    ) -> Sequence[Array]:
        results = evaluate(op, operands, attrs)
        # A view shares its operand's addresses, and so its marks.
        odd = [x for x in results if not _is_finite(x) and not any(np.may_share_memory(x, y) for y in operands)]
        if odd:
            location = node.location if node else self.locator.locate()
            if node and not (location and location.file) and (line := user_location()):
                # A compiled module of built-in layers has no line but that of its call.
                location = (location or line)._replace(file=line.file, line=line.line)
            self._note(op, location, operands, odd, attrs.get("accumulate", False), trips)
        return results

    def evaluate(self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any]) -> Sequence[Array]:
        """Evaluate an op, and note what it makes."""
        return self._applied(op, operands, attrs, None)

    def _judge(self, marks: _Marks, location: Location | None) -> None:
        """Raise if the code at `location` may not put such elements in a tensor."""
        # A hook or a custom Function may yet select its NaN away.
        may_select = location is not None and location.is_users_backward
        if marks.nan and (self.forward or (marks.backward and not may_select)):
            raise NanError(marks.nan)

    def stored(self, data: Array, memory: Array) -> None:
        """Note that the result of ops has become the elements of a tensor, which lie in `memory`."""
        if not _is_finite(data):
            self._judge(marks := self._marks_of(data), self.locator.locate())
            self._mark(memory, marks)

    def delivered(self, gradient: Array) -> None:
        """Raise if a gradient that a backward pass hands to the user has a NaN."""
        if not _is_finite(gradient) and np.isnan(gradient).any():
            line = user_location() or "an unknown line"
            unmade = (
                f"the backward pass at {line} gave a gradient with a NaN that no op made\n"
                "  It came from the gradient that the pass was given, from a hook, or from a custom Function.\n"
                f"  gradient: {_summary(gradient)}"
            )
            raise NanError(self._marks_of(gradient).nan or unmade)

    def run(self, compiled: CompiledGraph, addresses: Sequence[int], sizes: Sequence[int]) -> list[Storage]:
        """Interpret a program on copies, so that a NaN changes no state, and then run it."""
        graph = with_bodies(inline)(compiled.graph)
        graph, bindings = specialise_if_known(graph, bindings_of(graph, sizes))
        types = value_at(tuple(value.type for value in graph.inputs), bindings)
        real = dict(zip(graph.inputs, map(array_at, addresses, types), strict=True))
        inputs = {value: array.copy() if value in graph.writes else array for value, array in real.items()}
        for value in graph.writes:
            self.stored(real[value], inputs[value])
        for value, array in inputs.items():
            if value.is_gradient:
                self.delivered(array)
        search = _Search(self, graph, bindings)
        # A loop may be endless, and nothing has been changed yet.
        with signals.allowed():
            expected = [*search.run(graph, list(inputs.values())), *(inputs[value] for value in graph.writes)]
        storages = compiled.native(addresses, sizes)
        found = [*(storage.array for storage in storages), *(real[value] for value in graph.writes)]
        for value, wanted, array in zip(graph.results(), expected, found, strict=True):
            if not _is_finite(array):
                if np.isnan(array).any() and not np.isnan(wanted).any():
                    source = described(value.node.op.name if value.node else "an input", value.location)
                    raise NanError(
                        f"the compiled kernels made a NaN that the interpreter does not, on the way to {source}; "
                        "gradkiln.debug.compare names the kernel"
                    )
                self._mark(array, search.kept(value))
        return storages


@dataclass
class _Passage:
    """One run of a branch or a loop: its `trips` so far, and the marks of what it carries and of its outputs."""

    carried: list[_Marks]
    outputs: list[_Marks]
    trips: int = 0


class _Search(Interpreter):
    """Interprets a program under a watch. Marks go with the copies that a branch or a loop makes."""

    def __init__(self, watch: Watch, graph: Graph, bindings: Bindings) -> None:
        super().__init__(bindings, self._apply)
        self._watch = watch
        self._ends = set(graph.results())
        self._results = self._ends.union(*(levels[-1].graph.results() for levels in bodies_of(graph)))
        # The latest marks of each result of the graph or of a body.
        self._finals: dict[Value, _Marks] = {}
        self._passages: list[_Passage] = []
        self._trips: list[Trip] = []

    def kept(self, value: Value) -> _Marks:
        """Return the marks of one of the graph's results. A NaN that no tensor has held is nobody's fault."""
        marks = self._finals.get(value, _Marks())
        return marks if value.is_stored or value.traits.is_control else _Marks(infinities=marks.infinities)

    def _apply(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        return self._watch._applied(node.op, operands, node.attrs, node, self._trips)

    def _hand_on(self, arrays: Sequence[Array], marks: Sequence[_Marks]) -> None:
        for array, own in zip(arrays, marks, strict=True):
            if not _is_finite(array):
                self._watch._mark(array, own)

    def run_body(self, owner: Node, name: str, *inputs: Array) -> Sequence[Array]:
        body, passage = owner.attrs[name], self._passages[-1]
        carried = body.inputs[: len(passage.carried)]
        self._hand_on(inputs[: len(carried)], passage.carried)
        for value, array in zip(body.inputs, inputs, strict=True):
            if value in self._results:
                self._finals[value] = self._watch._marks_of(array)
        length = value_at(owner.attrs.get("length", 0), self.bindings)
        self._trips.append(Trip(Level(owner, name), passage.trips, length))
        outputs = self.run(body, inputs)
        self._trips.pop()
        passage.trips += 1
        for number, value in enumerate(carried):
            if value in body.writes:
                passage.carried[number] = self._finals[body.writes[value]]
        passage.outputs = list(map(_joined, passage.outputs, map(self._finals.__getitem__, body.outputs)))
        return outputs

    def evaluate(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        watch = self._watch
        if node.op.is_control:
            carried = list(map(watch._marks_of, operands[: len(node.bases)]))
            self._passages.append(_Passage(carried, [_Marks()] * (len(node.outputs) - len(carried))))
        results = super().evaluate(node, operands)
        if node.op.is_control:
            passage = self._passages.pop()
            self._hand_on(results, [*passage.carried, *passage.outputs])
        for value, result in zip(node.outputs, results, strict=True):
            if value.is_gradient:
                watch.delivered(result)
            if value.is_stored or value in self._results:
                self._finals[value] = watch._marks_of(result)
            if value.is_stored:
                watch._judge(self._finals[value], None if value in self._ends else node.location)
        return results
