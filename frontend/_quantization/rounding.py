"""Chooses the codes and the scales for groups of weights.

Scales are bfloat16, whose range is float32's, so no weight is too large or too small for them, and the stored types
do not depend on the numbers. Their few digits cost little, since the codes are chosen for the scale as it is stored.
"""

from __future__ import annotations

import numpy as np

from gradkiln.ir.ops.quantization import LARGEST_CODE
from gradkiln.ir.types import BF16, Array

# So many weights are worked on at a time, which keeps them in the cache.
_BLOCK = 1 << 16
_LOWEST_NIBBLE, _HIGHEST_NIBBLE = -8, 7
# In 4 bits, a group's largest magnitude is tried as each of these many steps.
_STEPS = np.linspace(7, 9, 9, dtype=np.float32)
_LIMITS = np.finfo(np.float32)
# Rounding to bfloat16 changes a number by less than this factor.
_ROUNDING = 1 + 2.0**-8


def _as_scales(exact: Array, largest_code: int) -> Array:
    """Round to bfloat16, within the range in which a scale is normal, and no code overflows with it."""
    sizes = np.abs(exact).clip(_LIMITS.tiny, _LIMITS.max / (largest_code * _ROUNDING))
    scales: Array = np.copysign(sizes, exact).astype(BF16.numpy)
    return scales


def _eight_bit_scales(columns: Array) -> Array:
    # Rounding upward clips no weight.
    return _as_scales(np.abs(columns).max(0) * (_ROUNDING / LARGEST_CODE), LARGEST_CODE)


def _four_bit_scales(columns: Array) -> Array:
    """Try several sets of codes, fit a scale to each by least squares, and keep the one that leaves least error.

    Each error counts by the magnitude of its weight. A plain fit clips the large weights, which matter most to a model.
    """
    highest, lowest = columns.max(0), columns.min(0)
    # The largest magnitude goes to the negative side, which has one more code.
    unit = np.where(highest > -lowest, -highest, -lowest)
    x = columns / np.where(unit == 0, 1, unit)
    importance = np.abs(x)
    best_gain, best = np.zeros_like(unit), np.zeros_like(unit)
    for steps in _STEPS:
        codes = np.rint(x * steps).clip(_LOWEST_NIBBLE, _HIGHEST_NIBBLE)
        weighted = codes * importance
        agreement, energy = np.einsum("ij,ij->j", weighted, x), np.einsum("ij,ij->j", weighted, codes)
        scale = agreement / np.maximum(energy, 1)
        # This is what the fit takes off the squared error.
        gain = scale * agreement
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    return _as_scales(best * unit, -_LOWEST_NIBBLE)


def integer_codes(matrix: Array, group: int, bits: int) -> tuple[Array, Array]:
    """Return the codes and the scales of a finite float32 matrix, as `dequantize` takes them, with its rows padded."""
    rows, length = matrix.shape
    groups = (np.pad(matrix, ((0, 0), (0, -length % group))) if length % group else matrix).reshape(-1, group)
    codes, scales = np.empty(groups.shape, np.int8), np.empty(len(groups), BF16.numpy)
    limits = (_LOWEST_NIBBLE, _HIGHEST_NIBBLE) if bits == 4 else (-LARGEST_CODE, LARGEST_CODE)
    count = max(_BLOCK // group, 1)
    for start in range(0, len(groups), count):
        block = slice(start, start + count)
        # NumPy is far quicker at reducing across rows than along short ones.
        columns = np.ascontiguousarray(groups[block].T)
        scales[block] = (_four_bit_scales if bits == 4 else _eight_bit_scales)(columns)
        codes[block] = np.rint(columns / scales[block].astype(np.float32)).clip(*limits).T
    codes = codes.reshape(rows, -1)
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4) if bits == 4 else codes, scales.reshape(rows, -1)
