"""ATen's Fourier transforms, one axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkiln._ops.fourier import Transform
from gradkiln._pytorch.reading.complex_numbers.rules import Complex
from gradkiln._pytorch.reading.plain import Lacking

# The work grows with the square of the length.
_LONGEST = 1024


def _transform(dim: int, length: Any, normalization: int) -> Transform:
    if length > _LONGEST:
        raise Lacking(f"it transforms more than {_LONGEST} elements")
    return Transform(torch.arange, dim, length, normalization / 2)


def _complex_to_complex(op: Any, dtype: Any, z: Complex, dims: Sequence[int], norm: int, forward: bool) -> Complex:
    for dim in dims:
        z = Complex(*_transform(dim, z.real.shape[dim], norm).of_complex(z.real, z.imag, forward=forward))
    return z


def _real_to_complex(op: Any, dtype: Any, x: Any, dims: Sequence[int], norm: int, onesided: bool) -> Complex:
    *others, last = dims
    z = Complex(*_transform(last, x.shape[last], norm).of_real(x, onesided=onesided))
    return _complex_to_complex(op, dtype, z, others, norm, forward=True)


def _complex_to_real(op: Any, dtype: Any, z: Complex, dims: Sequence[int], norm: int, length: Any) -> Any:
    *others, last = dims
    half = z.map(lambda part: part.narrow(last, 0, length // 2 + 1))
    z = _complex_to_complex(op, dtype, half, others, norm, forward=False)
    return _transform(last, length, norm).to_real(z.real, z.imag)


TRANSFORMS: dict[str, Callable[..., Any]] = {
    "_fft_c2c": _complex_to_complex,
    "_fft_r2c": _real_to_complex,
    "_fft_c2r": _complex_to_real,
}
