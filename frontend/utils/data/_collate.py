"""Turns samples into tensors, keeping the containers that they come in."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gradkiln._ops.creation import as_tensor, tensor
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F64


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"


def _mapping_like(model: Mapping[Any, Any], entries: dict[Any, Any]) -> Mapping[Any, Any]:
    if not isinstance(model, MutableMapping):
        return entries
    result = copy.copy(model)
    result.update(entries)
    return result


def _sequence_like(model: Sequence[Any], items: list[Any]) -> Sequence[Any]:
    return type(model)(*items) if hasattr(model, "_fields") else items


def default_convert(data: Any) -> Any:
    """Turn each NumPy array and scalar in one sample into a tensor. Sequences, but for named tuples, become lists."""
    if _is_numeric(data):
        return as_tensor(data)
    if isinstance(data, Mapping):
        return _mapping_like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _sequence_like(data, [default_convert(item) for item in data])
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the samples' tensors, arrays and numbers along a new first dimension. Python floats become float64."""
    first = batch[0]
    if isinstance(first, Tensor):
        return stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray) and _is_numeric(first):
        return stack([tensor(array) for array in batch])
    if isinstance(first, int | float) or _is_numeric(first):
        return tensor(batch, dtype=F64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _mapping_like(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        if len(sizes := set(map(len, batch))) > 1:
            raise RuntimeError(f"the samples of a batch must have one length, but have {sorted(sizes)}")
        return _sequence_like(first, [default_collate(column) for column in zip(*batch, strict=True)])
    kind = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else type(first).__name__
    raise TypeError(f"default_collate takes tensors, arrays, numbers, strings and containers of them, but got {kind}")
