"""The symbolic sizes of a trace: which sizes of the tensors from outside are symbols, and where calls find each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gradkiln._capture.recording.dynamism import Dynamism, Part
from gradkiln._core.impl import TensorImpl
from gradkiln.ir.graph import Location
from gradkiln.ir.layout import Layout, dense, is_contiguous, memory_order
from gradkiln.ir.sizes import UNBOUNDED, Dim, SizeScope, SymInt, hint, is_symbolic, refined
from gradkiln.ir.types import Shape


class Origin(NamedTuple):
    """Where each call finds a symbol's value: in a `part` of a tensor, or as a number. `label` spells it for users."""

    label: str
    holder: object
    part: Part
    axis: int = 0
    # A symbol is never negative, so a number that is stands for minus one.
    is_negated: bool = False


def exactly(number: object) -> object:
    """Return a key by which NaN equals itself, and -0.0 differs from 0.0. A long `int` has no `repr`."""
    return number if type(number) is int else repr(number)


class SymbolicSizes:
    """Without `dynamism`, only the sizes that are `expect`ed are symbolic."""

    def __init__(self, dynamism: Dynamism | None, locate: Callable[[], Location | None]) -> None:
        self.scope = SizeScope(locate)
        # By the names of the symbols.
        self.origins: dict[str, Origin] = {}
        # The paths of the numbers and the arrays that are inputs.
        self.numbers: list[str] = []
        self._dynamism = dynamism
        self._expected: dict[int, Shape] = {}
        self._namesakes: Counter[str] = Counter()

    @property
    def decides_views(self) -> bool:
        """Whether an op that copies at some sizes and not at others asks which at once (see `possible_views.py`)."""
        return self._dynamism is not None and self._dynamism.decides_views

    def decide_views_next_time(self) -> None:
        """Note that this trace has copied where it should not have."""
        if self._dynamism:
            self._dynamism.decides_views = True

    def declare(self, origin: Origin, value: int, lowest: int = 0, highest: int = UNBOUNDED) -> Dim:
        """Return a new size, which each call finds at `origin`."""
        if lowest == highest or not lowest <= value <= highest:
            return value
        name = f"s{len(self.origins)}"
        self.origins[name] = origin
        self._count()
        return self.scope.declare(name, value, lowest, highest)

    def expect(self, tensor: object, shape: Shape) -> None:
        """Give a contiguous tensor that the trace has yet to use a shape in symbols that exist."""
        self._expected[id(tensor)] = shape

    def is_expected(self, tensor: object) -> bool:
        """Whether a tensor was given its shape by `expect`."""
        return id(tensor) in self._expected

    def number_varies(self, path: str, value: float, *, is_counter: bool = False) -> bool:
        """Whether a number among the arguments, or a counter, is to be symbolic."""
        if self._dynamism is None:
            return False
        if is_counter:
            varies = self._dynamism.dynamic is not False
        else:
            (varies,) = self._dynamism.varying(
                f"{path}: {type(value)}", Part.NUMBER, [exactly(value)], is_argument=True
            )
        if varies and path not in self.numbers:
            self.numbers.append(path)
            self._count()
        return varies

    def array_varies(self, path: str, shape: Shape, digest: int | None, *, is_argument: bool) -> bool:
        """Whether a NumPy array is to be an input. One without a `digest` of its contents is, if any can be."""
        if self._dynamism is None or self._dynamism.dynamic is False:
            return False
        (varies,) = self._dynamism.varying(f"{path}: array", Part.NUMBER, [(shape, digest)], is_argument=is_argument)
        if varies or digest is None:
            self.numbers.append(path)
            self._count()
            return True
        # The tensor that stands for it in a later trace is to know what its shape has been.
        self._dynamism.varying(f"{path} 1", Part.SHAPE, shape, is_argument=is_argument)
        return False

    def _count(self) -> None:
        if self._dynamism:
            self._dynamism.symbols += 1

    def layout_of(self, tensor: Any, path: str, *, is_argument: bool, is_parameter: bool) -> Layout:
        """Return the layout, without its offset, that a tensor from outside has within the trace."""
        real: TensorImpl = tensor._impl
        layout = real.layout._replace(offset=0)
        if id(tensor) in self._expected:
            return dense(refined(self._expected[id(tensor)]))
        marks: Mapping[int, tuple[int, int]] = getattr(real, "dynamic_axes", {})
        if self._dynamism is None or not layout.shape or (is_parameter and not marks):
            return layout
        # The entries of an optimizer's state, for one, are all spelled alike.
        self._namesakes[path] += 1
        key = f"{path} {self._namesakes[path]}"
        varying = self._dynamism.varying(key, Part.SHAPE, layout.shape, is_argument=is_argument and not is_parameter)
        strides_vary = self._dynamism.varying(key, Part.STRIDES, layout.strides, is_argument=is_argument)
        if not (marks or any(varying) or any(strides_vary)):
            return layout
        is_dense = is_contiguous(layout)
        shape = list(layout.shape)
        for axis, size in enumerate(layout.shape):
            if varying[axis] or axis in marks:
                lowest, highest = marks.get(axis, (0, UNBOUNDED))
                # With gaps or repeats, the span of memory is a polynomial only while no axis is empty.
                origin = Origin(f"{path}.shape[{axis}]", tensor, Part.SHAPE, axis)
                shape[axis] = self.declare(origin, size, lowest if is_dense else max(lowest, 1), highest)
        if is_dense:
            return dense(tuple(shape)) if is_symbolic(tuple(shape)) else layout
        strides = self._strides(tensor, path, layout, tuple(shape), strides_vary)
        return Layout(tuple(shape), strides) if SymInt in map(type, (*shape, *strides)) else layout

    def _strides(self, tensor: object, path: str, real: Layout, shape: Shape, vary: Sequence[bool]) -> Shape:
        """Write each stride as the extent of the axes within it. One that leaves a gap is a symbol if it varies."""
        strides: list[Dim] = list(real.strides)
        extent: Dim = 1
        for axis in reversed(memory_order(real)):
            stride = real.strides[axis]
            if stride == hint(extent) or real.shape[axis] == 1:
                strides[axis] = extent
            elif stride == 0:
                continue
            elif stride > hint(extent):
                if vary[axis]:
                    origin = Origin(f"{path}.stride({axis})", tensor, Part.STRIDES, axis)
                    strides[axis] = self.declare(origin, stride, lowest=1)
                # Asking makes it a fact, from which follows that no two elements share a place.
                bool(strides[axis] >= extent)
            extent = strides[axis] * shape[axis]
        return tuple(strides)
