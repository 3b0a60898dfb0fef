"""Short discrete Fourier transforms, as products with the matrices of their cosines and sines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkiln._pytorch.reading.complex_numbers.rules import Complex
from gradkiln._pytorch.reading.plain import Lacking

# The work grows with the square of the length.
_LONGEST = 1024


def _waves(length: Any, rows: Any, columns: Any, normalization: int, dtype: Any) -> Complex:
    """Return `exp(2πi row column / length)`, over the length to the power of half of ATen's `normalization`."""
    if length > _LONGEST:
        raise Lacking(f"it transforms more than {_LONGEST} elements")
    steps = torch.arange(rows)[:, None] * torch.arange(columns) % length
    total = torch.full((), length, dtype=torch.float64)
    angles, scale = steps.double() * (2 * math.pi) / total, total ** (-normalization / 2)
    # The rounded sine of π is not 0, and would give a phase to the terms that have none.
    sines = angles.sin().masked_fill(2 * steps == length, 0)
    return Complex(angles.cos(), sines).map(lambda part: (part * scale).to(dtype))


def _along(x: Any, dim: int, matrix: Any) -> Any:
    return (x.transpose(dim, -1) @ matrix).transpose(dim, -1)


def _complex_to_complex(op: Any, dtype: Any, z: Complex, dims: Sequence[int], norm: int, forward: bool) -> Complex:
    for dim in dims:
        length = z.real.shape[dim]
        waves = _waves(length, length, length, norm, dtype)
        cosines, sines = waves.real, -waves.imag if forward else waves.imag
        z = Complex(
            _along(z.real, dim, cosines) - _along(z.imag, dim, sines),
            _along(z.real, dim, sines) + _along(z.imag, dim, cosines),
        )
    return z


def _real_to_complex(op: Any, dtype: Any, x: Any, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    *others, last = dims
    length = x.shape[last]
    waves = _waves(length, length, length // 2 + 1 if onesided else length, norm, dtype)
    z = Complex(_along(x, last, waves.real), _along(x, last, -waves.imag))
    return _complex_to_complex(op, dtype, z, others, norm, forward=True)


def _complex_to_real(op: Any, dtype: Any, z: Complex, dims: Sequence[int], norm: int, length: Any) -> Any:
    *others, last = dims
    count = length // 2 + 1
    z = _complex_to_complex(op, dtype, z.map(lambda part: part.narrow(last, 0, count)), others, norm, forward=False)
    # A term also stands for its conjugate in the other half, unless it is that itself.
    terms = torch.arange(count)[:, None]
    waves = _waves(length, count, length, norm, dtype).map(lambda part: part * (1 + (2 * terms % length != 0)))
    return _along(z.real, last, waves.real) - _along(z.imag, last, waves.imag)


TRANSFORMS: dict[str, Callable[..., Any]] = {
    "_fft_c2c": _complex_to_complex,
    "_fft_r2c": _real_to_complex,
    "_fft_c2r": _complex_to_real,
}
