"""How a quantised weight is stored, and the ops that give it back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradkiln._core.decoded import Decoded
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.recorder import Operand, apply_to_stored
from gradkiln._core.tensors import fix_symbols, impl_of, new_tensor, read, shape_of, wrap
from gradkiln.ir.layout import inverse_order
from gradkiln.ir.types import BF16, F16, F32, I8, DType, Shape, TensorType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

FLOAT_TYPES = {"bf16": BF16, "f16": F16}
INTEGER_BITS = {"int8": 8, "int4": 4}
SCHEMES = (*FLOAT_TYPES, *INTEGER_BITS)


def is_decoded(tensor: Tensor) -> bool:
    """Whether a tensor is a quantised weight, or a view of one."""
    return impl_of(tensor).storage.decoded is not None


def unrounded(tensor: Tensor) -> Tensor | None:
    """Return a quantised weight of a narrow float type in float32, still as such a weight. Otherwise return None."""
    impl = impl_of(tensor)
    storage = impl.storage.decoded and impl.storage.decoded.unrounded
    if not storage or tensor.requires_grad:
        return None
    return new_tensor(TensorImpl.new_base(storage, impl.layout, impl.trace))


def _as_stored(tensor: Tensor) -> Operand:
    """Read a tensor without widening it, so that kernels are handed the narrow data."""
    impl = impl_of(tensor)
    return Operand(impl.storage.read(impl.layout), impl.type)


def dequantize(codes: Operand, scales: Tensor, zeros: Operand, bits: int) -> Operand:
    """Apply the op of that name. Narrow scales are widened first only if they need a gradient."""
    if scales.requires_grad and modes.grad_enabled:
        return codes.apply("dequantize", read(scales).cast(F32), zeros, bits=bits)
    return apply_to_stored("dequantize", [codes, _as_stored(scales), zeros], bits=bits)


# With slots, a compiled function's guards see one object and nothing within it.
@dataclass(frozen=True, slots=True, eq=False)
class Encoding:
    """All about a quantised weight of this `shape` and `dtype` but its numbers.

    A float scheme stores the weight as it is shaped. For an integer one, the axes are put in `order`, and become a
    matrix with rows of `length`: the terms that a product sums. Rows are padded to whole groups, each with a scale.
    """

    name: str
    scheme: str
    shape: Shape
    dtype: DType
    order: tuple[int, ...] = ()
    length: int = 0
    group: int = 0
    rounds_activations: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the tensors that hold the numbers. Shapes would not tell a square from its transpose."""
        if self.scheme not in INTEGER_BITS:
            return ("codes",)
        is_transposed = self.order[-1] == len(self.order) - 2
        return ("transposed_codes", "transposed_scales") if is_transposed else ("codes", "scales")

    def _dequantized(self, codes: Tensor, scales: Tensor) -> Operand:
        stored, bits = _as_stored(codes), INTEGER_BITS[self.scheme]
        matrix = dequantize(stored, scales, stored.full(0, TensorType(I8, (1, 1))), bits)
        arranged = matrix.narrow(1, 0, self.length).reshape(tuple(self.shape[axis] for axis in self.order))
        return arranged.permute(inverse_order(self.order))

    def _check(self, parts: Sequence[Tensor]) -> None:
        expected = [self.shape]
        if self.scheme in INTEGER_BITS:
            rows, groups = math.prod(self.shape) // self.length, -(-self.length // self.group)
            expected = [(rows, groups * self.group * INTEGER_BITS[self.scheme] // 8), (rows, groups)]
        for kind, part, shape in zip(self.parts, parts, expected, strict=True):
            fix_symbols(shape_of(part))
            if part.shape != shape:
                raise RuntimeError(f"the {kind} of {self.name!r} need shape {list(shape)}, not {list(part.shape)}")

    def decode(self, *parts: Tensor) -> Tensor:
        """Return the weight, as a new tensor that cannot be written."""
        self._check(parts)
        if self.scheme in INTEGER_BITS:
            numbers = self._dequantized(*parts)
        else:
            numbers = apply_to_stored("cast", [_as_stored(parts[0])], dtype=F32)
        wide = wrap(numbers)
        weight = wide.to(self.dtype)
        storage, note = impl_of(weight).storage, Decoded(self.name, self.group if self.rounds_activations else 0, None)
        impl_of(wide).storage.decoded = note
        storage.decoded = note._replace(unrounded=impl_of(wide).storage) if self.dtype.is_narrow else note
        if modes.trace is None and not weight.is_cuda:
            storage.array.flags.writeable = False
        return weight
