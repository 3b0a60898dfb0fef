"""Turns samples into tensors, keeping the containers that they come in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._core.pytorch import is_pytorch
from gradkiln._core.pytree import children, with_children
from gradkiln._ops.creation import adopt, as_tensor, tensor
from gradkiln._ops.rearranging import stack
from gradkiln._tensor import Tensor
from gradkiln.ir.types import F64


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU"


def _rebuilt(model: Any, new: dict[Any, Any]) -> Any:
    """As in PyTorch, a sequence that is no named tuple becomes a list."""
    if isinstance(model, Mapping):
        return with_children(model, new)
    return type(model)(*new.values()) if hasattr(model, "_fields") else list(new.values())


def default_convert(data: Any) -> Any:
    """Turn one sample's NumPy values and PyTorch tensors into tensors. Sequences but named tuples become lists."""
    if _is_numeric(data):
        return as_tensor(data)
    if isinstance(data, Mapping | Sequence) and not isinstance(data, str | bytes):
        return _rebuilt(data, {key: default_convert(child) for key, child in children(data).items()})
    return adopt(data)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the samples' tensors, arrays and numbers along a new first dimension. Python floats become float64."""
    first = batch[0]
    if isinstance(first, Tensor) or is_pytorch(first):
        return stack(list(map(adopt, batch)))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray) and _is_numeric(first):
        return stack([tensor(array) for array in batch])
    if isinstance(first, int | float) or _is_numeric(first):
        return tensor(batch, dtype=F64 if isinstance(first, float) else None)
    if isinstance(first, Mapping):
        return _rebuilt(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        if len(sizes := set(map(len, batch))) > 1:
            raise RuntimeError(f"the samples of a batch must have one length, but have {sorted(sizes)}")
        # As in PyTorch, each column is a tuple, and a column of strings stays one.
        columns = zip(*batch, strict=True)
        return _rebuilt(first, dict(enumerate(map(default_collate, columns))))
    kind = f"an array of {first.dtype}" if isinstance(first, np.ndarray) else type(first).__name__
    raise TypeError(f"default_collate takes tensors, arrays, numbers, strings and containers of them, but got {kind}")
