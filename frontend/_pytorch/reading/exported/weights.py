"""Copies a model's tensors, so that those which are tied or overlap still do."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gradkiln._core.modes import switched
from gradkiln._ops.creation import adopt, from_numpy, tensor
from gradkiln._tensor import Tensor
from gradkiln.ir.types import Array
from gradkiln.nn.parameter import Parameter
from gradkiln.runtime.storage import CPU


def array_of(source: Any, path: str) -> Array:
    """Return a tensor's elements, which may share its memory. A complex one gives its `view_as_real`."""
    source = torch.view_as_real(source.resolve_conj()) if source.is_complex() else source
    try:
        imported: Tensor = adopt(source.detach() if source.is_meta else source.detach().cpu())
        return imported.numpy()
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise type(error)(f"cannot import {path}: {error}") from None


def view_key(source: Any) -> Hashable:
    """Return what is equal for tensors that are the same view of the same memory."""
    if source.layout is not torch.strided or source.is_meta or not source.numel():
        return id(source)
    return source.data_ptr(), source.device, source.dtype, source.shape, source.stride(), source.requires_grad


def _span(array: Array) -> tuple[int, int]:
    start = array.ctypes.data
    return start, start + array.itemsize + sum(
        (n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)
    )


def _overlapping(arrays: Mapping[str, Array]) -> Iterator[list[str]]:
    """Yield the paths in groups, of which no two share memory."""
    group, end = list[str](), 0
    for path in sorted(arrays, key=lambda path: arrays[path].ctypes.data):
        start, stop = _span(arrays[path])
        if not arrays[path].size:
            yield [path]
            continue
        if group and start >= end:
            yield group
            group = []
        group.append(path)
        end = max(end, stop)
    yield from [group] if group else []


def _copied_together(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    starts, stops = zip(*map(_span, arrays.values()), strict=True)
    first = min(starts) // 8 * 8
    memory = np.zeros(max(stops) - first, np.uint8)
    copies = {}
    for (path, array), start in zip(arrays.items(), starts, strict=True):
        view: Array = np.ndarray(array.shape, array.dtype, memory, start - first, array.strides)
        view[...] = array
        copies[path] = from_numpy(view)
    return copies


def copied(sources: Mapping[str, Any], parameters: Collection[str]) -> dict[str, Tensor]:
    """Return a copy of each tensor, with its strides. It is a `Parameter` if its path is among `parameters`."""
    arrays = {path: array_of(source, path) for path, source in sources.items()}
    copies: dict[str, Tensor] = {}
    with switched(device=CPU):
        for group in _overlapping(arrays):
            path, *others = group
            if others or not arrays[path].flags.c_contiguous:
                copies |= _copied_together({path: arrays[path] for path in group})
            else:
                copies[path] = tensor(arrays[path])
    return copies | {
        path: Parameter(copies[path], sources[path].requires_grad) for path in parameters if path in copies
    }
