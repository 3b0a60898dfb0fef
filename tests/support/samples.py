"""Inputs for the cases of the op table: odd, large, unit and empty sizes, in several layouts."""

import itertools
import zlib
from typing import NamedTuple

import numpy as np


class Variant(NamedTuple):
    sizes: dict
    layout: str


SMALL = Variant({"a": 3, "b": 5, "c": 2}, "transposed")
VARIANTS = [
    Variant({"a": 3, "b": 37, "c": 5}, "dense"),
    Variant({"a": 19, "b": 131, "c": 17}, "transposed"),
    Variant({"a": 7, "b": 18, "c": 3}, "gaps"),
    Variant({"a": 1, "b": 1, "c": 1}, "dense"),
    Variant({"a": 0, "b": 4, "c": 2}, "dense"),
    Variant({"a": 2, "b": 0, "c": 3}, "gaps"),
]


class Sample(NamedTuple):
    arrays: list
    layout: str

    def tensors(self, T, requires_grad=False):
        """Return fresh tensors of library `T`. Those that are floats may be leaves."""
        return [_placed(T, a, self.layout).requires_grad_(requires_grad and a.dtype.kind == "f") for a in self.arrays]


def _placed(T, array, layout):
    if layout == "dense" or not array.ndim:
        return T.tensor(array)
    if layout == "transposed":
        return T.tensor(array.T.copy()).permute(*reversed(range(array.ndim))).detach()
    inner = (slice(1, None, 2),) * array.ndim
    spread = np.ones([2 * size + 1 for size in array.shape], array.dtype)
    spread[inner] = array
    return T.tensor(spread)[inner].detach()


def _array(rng, spec, sizes, dtype):
    dims, _, kind = spec.partition(":")
    shape = [int(sizes.get(dim, dim)) for dim in dims.split()]
    if kind.startswith("below"):
        return np.asarray(rng.integers(0, max(sizes[kind.split()[1]], 1), shape))
    if kind == "mask" or dtype == "bool":
        return np.asarray(rng.random(shape) < 0.6)
    is_float = dtype.startswith("float")
    values = np.asarray(rng.uniform(-2, 2, shape) if is_float else rng.integers(-9, 10, shape))
    if kind:
        values = (np.abs(values) + 1) * (np.where(values < 0, -1, 1) if kind == "nonzero" else 1)
    return np.asarray(values).astype(dtype)


def sample(case, variant, dtype):
    rng = np.random.default_rng(zlib.crc32(f"{case.name} {variant} {dtype}".encode()))
    return Sample([_array(rng, spec, variant.sizes, dtype) for spec in case.args], variant.layout)


def special_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 2.5, 3, 100, 2**31, 1e10, info.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    return np.array([n for n in (info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 7, info.max) if n >= info.min], dtype)


def _specials(case, dtype):
    values = special_values(dtype)
    if len(case.args) == 1:
        return Sample([np.array(list(itertools.product(values, values)), dtype).reshape(-1, 2)], "dense")
    second = values[values != 0] if "nonzero" in case.args[1] and values.dtype.kind != "f" else values
    return Sample([np.repeat(values[:, None], len(second), 1), second], "dense")


def samples(case, specials=True):
    """Return every variant in the case's first dtype, and one odd-sized sample and the special values in each."""
    first, *others = case.dtypes
    found = [sample(case, variant, first) for variant in VARIANTS]
    found += [sample(case, VARIANTS[0], dtype) for dtype in others]
    return found + [_specials(case, dtype) for dtype in case.dtypes if case.specials and specials]
