"""Makes tensors from what a file says about them, none of which is trusted."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradkiln._core.impl import TensorImpl
from gradkiln._core.tensors import new_tensor
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import Layout
from gradkiln.ir.types import DTYPES, DType
from gradkiln.runtime.storage import Storage


class FormatError(Exception):
    """Why a file cannot be loaded. `load` adds its name."""


@contextmanager
def reading(kind: str) -> Iterator[None]:
    """Report as damage whatever goes wrong in following a file's description, which can be anything."""
    try:
        yield
    except (FormatError, pickle.UnpicklingError, MemoryError):
        raise
    except Exception as error:
        raise FormatError(f"this {kind} file is truncated or damaged ({type(error).__name__}: {error})") from error


def dtype_named(name: str) -> DType:
    """Return the element type with a name such as `float32`."""
    for dtype in DTYPES.values():
        if dtype.name == name:
            return dtype
    raise FormatError(f"it uses the dtype {name}, which gradkiln lacks")


def checked_view(storage: Storage, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Return a tensor that views `storage`, provided that all its elements lie inside."""
    layout = Layout(tuple(shape), tuple(strides), offset)
    where = f"a tensor of shape {list(shape)}, strides {list(strides)} and offset {offset}"
    if len(shape) != len(strides) or not all(type(n) is int and 0 <= n < 2**60 for n in (*shape, *strides, offset)):
        raise FormatError(f"{where} is impossible")
    if not layout.numel:
        layout = layout._replace(offset=0)
    if layout.span()[1] > storage.array.size:
        raise FormatError(f"{where} reaches outside its {storage.array.size} stored elements")
    return new_tensor(TensorImpl.new_base(storage, layout, None))
