"""Follows NaNs and infinities from the op that makes them.

A function of the API may compute a NaN and then select it away, so a NaN is an error only once a tensor holds it.
For `detect_anomaly` the program may do the same, and a NaN is an error only once it has gone through a backward pass.
A NaN in a gradient that the user gets is an error wherever it came from.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gradkiln._capture.compiled import CompiledGraph
from gradkiln._core.frames import Locator, user_location
from gradkiln._core.source_lines import source_of
from gradkiln.ir.graph import Location, Node, described
from gradkiln.ir.interpreter import evaluate, interpret
from gradkiln.ir.op import Op
from gradkiln.ir.specialisation import bindings_of, specialise
from gradkiln.ir.types import Array, TensorType, dtype_of
from gradkiln.passes.inline import inline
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

    def _report(self, op: Op, location: Location | None, operands: Sequence[Array], origins: Sequence[str]) -> str:
        is_given = any(np.isnan(operand).any() for operand in operands)
        what = "was given a NaN, which came from the data or from a constant" if is_given else "made a NaN"
        lines = [f"{described(op.name, location)} {what}", *filter(None, [f"    {source_of(location)}".rstrip()])]
        if location and location.gradient_of:
            forward = "that is the forward line" if location.file else "its forward op ran before the search began"
            forward = "the last line is your code within it" if location.is_users_backward else forward
            lines.append(f"  This is in the backward pass; {forward}.")
        lines += [f"  operand {number}: {_summary(operand)}" for number, operand in enumerate(operands)]
        return "\n".join(lines + [f"  An infinity among them {origin}." for origin in origins])

    def _note(
        self, op: Op, location: Location | None, operands: Sequence[Array], results: Sequence[Array], adds: bool
    ) -> None:
        here, marks = described(op.name, location), list(map(self._marks_of, operands))
        origins = [
            origin
            for operand, own in zip(operands, marks, strict=True)
            if np.isinf(operand).any()
            for origin in own.infinities or [f"was already in an operand of {here}"]
        ]
        origins = list(dict.fromkeys(origins))[:_MOST_ORIGINS]
        nan, _, backward = max(marks, key=lambda own: (own.backward, bool(own.nan)), default=_Marks())
        # A NaN with which the user marks missing data may pass through an op that only moves elements.
        computes = operands and (adds or not op.only_moves)
        in_backward = bool(location and location.gradient_of)
        if nan and in_backward and not backward:
            nan += f"\n  It enters the backward pass by {here}."
        if computes and not nan and any(np.isnan(result).any() for result in results):
            nan = self._report(op, location, operands, origins)
        made = _Marks(nan, tuple(origins) or (f"first arose in {here}",), bool(nan) and (backward or in_backward))
        for result in results:
            self._mark(result, made)

    def _applied(
        self, op: Op, operands: Sequence[Array], attrs: Mapping[str, Any], node: Node | None
    ) -> Sequence[Array]:
        results = evaluate(op, operands, attrs)
        # A view shares its operand's addresses, and so its marks.
        odd = [x for x in results if not _is_finite(x) and not any(np.may_share_memory(x, y) for y in operands)]
        if odd:
            location = node.location if node else self.locator.locate()
            if node and not (location and location.file) and (line := user_location()):
                # A compiled module of built-in layers has no line but that of its call.
                location = (location or line)._replace(file=line.file, line=line.line)
            self._note(op, location, operands, odd, attrs.get("accumulate", False))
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
        graph, finals = inline(compiled.graph), dict[Any, _Marks]()
        graph = specialise(graph, bindings_of(graph, sizes)) if sizes else graph
        real = {value: array_at(address, value.type) for value, address in zip(graph.inputs, addresses, strict=True)}
        inputs = {value: array.copy() if value in graph.writes else array for value, array in real.items()}
        for value in graph.writes:
            self.stored(real[value], inputs[value])
        for value, array in inputs.items():
            if value.is_gradient:
                self.delivered(array)
        ends = set(graph.results())

        def apply(node: Node, operands: Sequence[Array]) -> Sequence[Array]:
            results = self._applied(node.op, operands, node.attrs, node)
            for value, result in zip(node.outputs, results, strict=True):
                if value.is_gradient:
                    self.delivered(result)
                if value.is_stored:
                    finals[value] = self._marks_of(result)
                    self._judge(finals[value], None if value in ends else node.location)
                elif value in ends:
                    finals[value] = _Marks(infinities=self._marks_of(result).infinities)
            return results

        expected = [*interpret(graph, list(inputs.values()), apply=apply), *(inputs[value] for value in graph.writes)]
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
                self._mark(array, finals.get(value, _Marks()))
        return storages
