"""Complex numbers, as far as rotary position embeddings use them: a pair of real tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradkiln._core.pytorch import kind_of
from gradkiln._ops.autocast import follows_autocast
from gradkiln._ops.rearranging import stack
from gradkiln._ops.shapes import broadcast_tensors

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

__all__ = ["complex", "polar", "view_as_complex", "view_as_real"]

# Pickles that version 0.1.0 wrote look for `Complex` there.
sys.modules["gradkiln._ops.rotations"] = sys.modules[__name__]

_SHARED = ("shape", "ndim", "dim", "size", "device")
_ON_EACH_PART = (
    "clone", "contiguous", "detach", "expand", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze",
    "view",
)  # fmt: skip


class Complex:
    """The `real` and `imag` parts of a complex tensor, which can be indexed, reshaped and multiplied."""

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        if not real.dtype.is_floating_point or real.dtype is not imag.dtype:
            raise RuntimeError(f"complex numbers need two parts of one float dtype, not {real.dtype} and {imag.dtype}")
        self.real, self.imag = real, imag

    def _each(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def __getattr__(self, name: str) -> Any:
        if name in _SHARED:
            return getattr(self.real, name)
        if name in _ON_EACH_PART:
            return lambda *args, **kwargs: self._each(lambda part: getattr(part, name)(*args, **kwargs))
        raise AttributeError(f"a complex tensor has no {name!r} in gradkiln; use its .real and .imag")

    def to(self, device: Any) -> Complex:
        """Move to a device."""
        return self._each(lambda part: part.to(device=device))

    def __len__(self) -> int:
        return len(self.real)

    def __getitem__(self, key: Any) -> Complex:
        return self._each(lambda part: part[key])

    def __mul__(self, other: Any) -> Complex:
        if not isinstance(other, Complex):
            return self._each(lambda part: part * other)
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __eq__(self, other: object) -> bool:
        raise TypeError("complex tensors cannot be compared in gradkiln; compare their .real and .imag")

    __rmul__ = __mul__
    __hash__ = object.__hash__


def complex(real: Tensor, imag: Tensor) -> Complex:
    """Return the complex numbers with these parts."""
    return Complex(*(part.clone() for part in broadcast_tensors(real, imag)))


@follows_autocast
def polar(abs: Tensor, angle: Tensor) -> Complex:
    """Return the complex numbers with these lengths and angles."""
    return Complex(abs * angle.cos(), abs * angle.sin())


@follows_autocast
def view_as_complex(input: Tensor) -> Complex:
    """Take the last dimension, of size 2, as real and imaginary parts."""
    if input.shape[-1:] != (2,):
        raise RuntimeError(f"view_as_complex needs a last dimension of size 2, but got shape {list(input.shape)}")
    return Complex(input[..., 0], input[..., 1])


def view_as_real(input: Complex) -> Tensor:
    """Return a copy of the parts, along a new last dimension."""
    if not isinstance(input, Complex):
        raise RuntimeError(f"view_as_real needs a complex tensor, but got {kind_of(input)}")
    return stack([input.real, input.imag], -1)
