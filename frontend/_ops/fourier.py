"""Discrete Fourier transforms along one axis, as products with the matrices of their cosines and sines.

The tensors may be PyTorch's, whose complex ops are lowered before they reach gradkiln.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

# The real and the imaginary part.
Parts = tuple[Any, Any]


def _along(x: Any, dim: int, matrix: Any) -> Any:
    return (x.transpose(dim, -1) @ matrix).transpose(dim, -1)


class Transform(NamedTuple):
    """A transform of `length` points, divided by `length ** power`. `arange` is that of the tensors' library."""

    arange: Callable[[Any], Any]
    dim: int
    length: Any
    power: float

    def _waves(self, rows: Any, columns: Any, dtype: Any) -> Parts:
        """Return `exp(2πi row column / length)`, scaled."""
        steps = self.arange(rows)[:, None] * self.arange(columns) % self.length
        total = steps.new_full((), self.length).double()
        angles, scale = steps.double() * (2 * math.pi) / total, total**-self.power
        # The rounded sine of π is not 0, and would give a phase to the terms that have none.
        sines = angles.sin().masked_fill(2 * steps == self.length, 0)
        return (angles.cos() * scale).to(dtype), (sines * scale).to(dtype)

    def of_complex(self, real: Any, imag: Any, *, forward: bool) -> Parts:
        """Return the spectrum of a complex signal, or the signal of a spectrum."""
        cosines, sines = self._waves(self.length, self.length, real.dtype)
        sines = -sines if forward else sines
        return (
            _along(real, self.dim, cosines) - _along(imag, self.dim, sines),
            _along(real, self.dim, sines) + _along(imag, self.dim, cosines),
        )

    def of_real(self, x: Any, *, onesided: bool) -> Parts:
        """Return the spectrum of a real signal, or only its first half."""
        cosines, sines = self._waves(self.length, self.length // 2 + 1 if onesided else self.length, x.dtype)
        return _along(x, self.dim, cosines), _along(x, self.dim, -sines)

    def to_real(self, real: Any, imag: Any) -> Any:
        """Return the real signal whose spectrum has this first half."""
        count = self.length // 2 + 1
        # A term also stands for its conjugate in the other half, unless it is that itself.
        times = 1 + (2 * self.arange(count)[:, None] % self.length != 0)
        cosines, sines = self._waves(count, self.length, real.dtype)
        return _along(real, self.dim, cosines * times) - _along(imag, self.dim, sines * times)
