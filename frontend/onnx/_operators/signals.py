"""Fourier transforms, and the mel scale. The last axis of a signal has its real part, and perhaps its imaginary one."""

from __future__ import annotations

import numpy as np

from gradkiln._ops.arguments import wrap_dim
from gradkiln._ops.creation import arange, zeros_like
from gradkiln._ops.fourier import Transform
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F32, Array, DType
from gradkiln.nn import functional as F
from gradkiln.onnx._errors import UnsupportedError
from gradkiln.onnx._operators.record import Axes, Ints, Known, Statistic, Translations

# The work and the memory grow with the square of the length.
_LONGEST = 4096


def _fitted(x: Tensor, axis: int, length: int) -> Tensor:
    """Cut an axis to a length, or fill it up with zeros."""
    return F.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, length - x.size(axis)])


def _transformed(x: Tensor, axis: int, length: int, *, inverse: bool, onesided: bool) -> Tensor:
    if length > _LONGEST:
        raise UnsupportedError(f"a transform of {length} points is not supported; the most are {_LONGEST}")
    if length < 1 or axis == x.ndim - 1 or x.size(-1) not in (1, 2):
        raise RuntimeError(f"cannot transform {length} points along the axis {axis} of shape {list(x.shape)}")
    transform = Transform(arange, axis, length, 1 if inverse else 0)
    real, *imag = _fitted(x, axis, length // 2 + 1 if inverse and onesided else length).unbind(-1)
    if inverse and onesided:
        signal: Tensor = transform.to_real(real, imag[0] if imag else zeros_like(real))
        return signal.unsqueeze(-1)
    if imag and onesided:
        raise RuntimeError("the transform of a complex signal cannot be onesided")
    if imag:
        return stack(transform.of_complex(real, imag[0], forward=not inverse), -1)
    cosines, sines = transform.of_real(real, onesided=onesided)
    return stack([cosines, -sines if inverse else sines], -1)


def _dft(
    x: Tensor,
    length: Ints | None = None,
    axis: Axes | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    if axis is None:
        axis = 1 if opset < 20 else -2
    dim = wrap_dim(axis if isinstance(axis, int) else axis[0], x.ndim)
    (points,) = length or [2 * (x.size(dim) - 1) if inverse and onesided else x.size(dim)]
    return _transformed(x, dim, points, inverse=bool(inverse), onesided=bool(onesided))


def _stft(
    x: Tensor, step: Axes, window: Statistic | None = None, length: Ints | None = None, *, onesided: int = 1
) -> Tensor:
    # PyTorch's exporter leaves out the last axis of a real signal.
    signal = x.unsqueeze(2) if x.ndim == 2 else x
    (points,) = length or [signal.size(1) if window is None else window.size(0)]
    if signal.ndim != 3 or (window is not None and window.shape != (points,)):
        raise RuntimeError(f"the signal of shape {list(x.shape)}, or its window, does not fit frames of {points}")
    frames = signal.unfold(1, points, step[0])
    windowed = frames if window is None else frames * window
    return _transformed(windowed.mT, 2, points, inverse=False, onesided=bool(onesided))


def _mel_weights(
    bands: Known, length: Known, rate: Known, lowest: Known, highest: Known, *, output_datatype: DType = F32
) -> Array:
    """Each band is a triangle over whole bins, which reaches from the peak of the band before to that of the next."""
    count, bins = bands.item() + 2, np.arange(length.item() // 2 + 1)[:, None]
    first, last = (2595 * np.log10(1 + float(hertz.item()) / 700) for hertz in (lowest, highest))
    frequencies = 700 * (10 ** (np.linspace(first, last, count, endpoint=False) / 2595) - 1)
    edges = (length.item() + 1) * frequencies // rate.item()
    if edges.min() < 0 or edges.max() > len(bins):
        raise RuntimeError(f"the band from {lowest} to {highest} Hz does not fit a rate of {rate}")
    before, peak, after = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (bins - before) / np.maximum(peak - before, 1), (after - bins) / np.maximum(after - peak, 1)
    weights: Array = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return weights.astype(output_datatype.numpy)


TRANSLATIONS: Translations = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
