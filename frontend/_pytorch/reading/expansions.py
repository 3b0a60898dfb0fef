"""The ways to write one op as others. Each is a function that takes the op's arguments as fake tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table

from gradkiln._pytorch.reading.plain import Lacking
from gradkiln._pytorch.reading.schemas import schema_of

aten = torch.ops.aten


class Expansion(NamedTuple):
    """PyTorch differentiates the op just as it would the `function`, if that `keeps_gradient`."""

    function: Callable[..., Any]
    keeps_gradient: bool


def _resize(x: Any, size: Any, *, memory_format: Any = None) -> Any:
    if list(x.shape) == list(size) and memory_format is None:
        return x
    if x.numel():
        raise Lacking("it resizes a tensor that has elements")
    return torch.empty(size, dtype=x.dtype, memory_format=memory_format)


def _as_strided_scatter(x: Any, source: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    copy = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    copy.as_strided(size, stride, 0 if storage_offset is None else storage_offset - x.storage_offset()).copy_(source)
    return copy


def _without_masks(op: Any, x: Any, indices: Any, *rest: Any, **options: Any) -> Any:
    """Index by the places at which each mask is true."""
    places: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask and not index.ndim:
            raise Lacking("a mask has no dimensions")
        places += index.nonzero().unbind(1) if is_mask else [index]
    return op(x, places, *rest, **options)


def _cosine_window(
    length: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, dtype: Any = None, **placement: Any
) -> Any:
    """Hamming's window, of which Hann's is a case."""
    dtype = dtype or torch.get_default_dtype()
    if length <= 1:
        return torch.ones(length, dtype=dtype)
    turns = torch.arange(length, dtype=torch.float64) / (length if periodic else length - 1)
    return (alpha - beta * torch.cos(2 * math.pi * turns)).to(dtype)


_HAMMING = ("default", "periodic", "periodic_alpha", "periodic_alpha_beta")
# For ops that PyTorch does not decompose, at least in its oldest version that we take.
OWN: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: functools.partial(_without_masks, aten.index_put.default),
    aten.hann_window.default: functools.partial(_cosine_window, alpha=0.5, beta=0.5),
    aten.hann_window.periodic: functools.partial(_cosine_window, alpha=0.5, beta=0.5),
    **{getattr(aten.hamming_window, overload): _cosine_window for overload in _HAMMING},
    aten.resize_.default: _resize,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.as_strided_copy.default: lambda *args, **kwargs: aten.as_strided(*args, **kwargs).clone(
        memory_format=torch.contiguous_format
    ),
}


def expansions(op: Any) -> Iterator[Expansion]:
    """Yield the ways to expand an overload, the best first."""
    if op in OWN:
        yield Expansion(OWN[op], True)
        return
    if schema_of(op).is_composite:
        yield Expansion(op.decompose, True)
    if op in decomposition_table:
        # PyTorch itself differentiates a few ops by their decompositions.
        yield Expansion(decomposition_table[op], torch._C.DispatchKey.Autograd in op.py_kernels)
    if op.namespace == "prims" and hasattr(op, "impl_aten"):
        yield Expansion(op.impl_aten, True)
