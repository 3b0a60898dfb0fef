"""Makes an input of a NumPy array that varies, where traced code only turns it into a tensor or indexes with it.

A tensor takes the array's place on the stack. Each call's guards copy the array into such a tensor, which is then
checked as an argument is. Any other use of the array is noted as usual, and so guards its contents.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln._capture.guarding.watching.refs import Ref
from gradkiln._capture.guarding.watching.state import MAX_ARRAY_BYTES, Recall, State
from gradkiln._capture.recording.scalars import SymbolicScalars
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.tensors import new_tensor
from gradkiln._ops import creation
from gradkiln._tensor import Tensor
from gradkiln.ir.layout import dense
from gradkiln.ir.types import DTYPES, Array, dtype_of
from gradkiln.runtime.storage import CPU, Storage

# A mask decides a shape.
_INDEX_TYPES = frozenset(map(np.dtype, (np.int32, np.int64)))


def _is_element_type(dtype: np.dtype[Any]) -> bool:
    # The name comes first, since NumPy's bfloat16 takes an import.
    return any(dtype.name == ours.name and dtype == ours.numpy for ours in DTYPES.values())


def _copied(array: Array) -> Tensor:
    """Return a tensor of its own, so that no later write to the array can reach a result or a backward pass."""
    storage = Storage(np.array(array, order="C"), dtype_of(array.dtype))
    return new_tensor(TensorImpl.new_base(storage, dense(array.shape), None))


def _as_tensor(data: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return creation.as_tensor(creation.read_only_copy(data), dtype, device)


# For each function that converts an array, one that does the same with a tensor.
_CONVERTERS: dict[object, Callable[..., Tensor]] = {
    creation.tensor: creation.tensor,
    creation.as_tensor: _as_tensor,
    creation.from_numpy: creation.read_only_copy,
}


def _is_ordinary_tensor(obj: object) -> bool:
    return issubclass(type(obj), Tensor) and type(obj).__module__.startswith("gradkiln")


class Arrays:
    """Which arrays vary is for `scalars` to say. Each method returns the operands to use, or None to keep them."""

    def __init__(self, state: State, scalars: SymbolicScalars) -> None:
        self._state = state
        self._scalars = scalars
        # By the `id` of an array.
        self._tensors: dict[int, Tensor] = {}
        self._fixed: set[int] = set()

    def _tensor_for(self, array: Any) -> Tensor | None:
        state, ref = self._state, self._state.refs.get(id(array))
        if type(array) is not np.ndarray or ref is None or ref.data or not _is_element_type(array.dtype):
            return None
        if id(array) in self._fixed:
            return None
        if not self._scalars.has_python or modes.device != CPU or (state.writes and self._is_written(array)):
            return None
        if id(array) not in self._tensors:
            if ref.is_state and array.nbytes > MAX_ARRAY_BYTES:
                # Most likely it is a table that never changes. A refusal says how to spare each call its copy.
                return None
            state.claim(array)
            # No guard could compare so large a one.
            digest = hash(array.tobytes()) if array.nbytes <= MAX_ARRAY_BYTES else None
            if not self._scalars.sizes.array_varies(ref.path, array.shape, digest, is_argument=not ref.is_state):
                self._fixed.add(id(array))
                return None
            ref.is_compared = True
            tensor = self._tensors[id(array)] = _copied(array)
            state.reach(tensor, ref.path, ref.via, is_state=False)
            state.recalls.append(Recall(_copied, (array,), {}, True, tensor, ref.path, state.line(), is_state=False))
        return self._tensors[id(array)]

    def _written(self) -> list[Ref]:
        return [ref for ref in self._state.refs.values() if ref.data and ref.data.is_written]

    def _is_written(self, array: Array) -> bool:
        return any(np.may_share_memory(array, ref.obj) for ref in self._written())

    def finish(self) -> None:
        """Guard that an input, which is copied before the call, shares no more with what that writes than it did."""
        state = self._state
        for written, key in itertools.product(self._written() if self._tensors else (), self._tensors):
            operands = state.refs[key].obj, written.obj
            path = f"whether {state.refs[key].path} shares memory with {written.path}"
            is_shared = np.may_share_memory(*operands)
            state.recalls.append(Recall(np.may_share_memory, operands, {}, True, is_shared, path, None, is_state=False))

    def in_call(self, function: Any, first: Any) -> list[Any] | None:
        """Look at a function and its first argument."""
        if type(first) is not np.ndarray or type(function) is not types.FunctionType:
            return None
        converter = _CONVERTERS.get(vars(function).get("__wrapped__", function) if _is_ours(function) else None)
        tensor = self._tensor_for(first) if converter else None
        return None if tensor is None else [converter, tensor]

    def in_operator(self, left: Any, right: Any, *, is_in_place: bool = False) -> list[Any] | None:
        """Look at the two sides of an operator."""
        if type(left) is not np.ndarray and type(right) is not np.ndarray:
            return None
        if _is_ordinary_tensor(left) and (tensor := self._tensor_for(right)) is not None:
            return [left, tensor]
        if not is_in_place and _is_ordinary_tensor(right) and (tensor := self._tensor_for(left)) is not None:
            return [tensor, right]
        return None

    def in_subscript(self, obj: Any, key: Any) -> list[Any] | None:
        """Look at what is indexed, and at the key."""
        if type(key) not in (np.ndarray, tuple) or not _is_ordinary_tensor(obj):
            return None
        if type(key) is tuple and id(key) in self._state.refs:
            return None
        items = key if type(key) is tuple else (key,)
        is_index = (type(item) is np.ndarray and item.dtype in _INDEX_TYPES for item in items)
        tensors = [self._tensor_for(item) if fits else None for item, fits in zip(items, is_index, strict=True)]
        if all(tensor is None for tensor in tensors):
            return None
        others = tuple(item if tensor is None else tensor for item, tensor in zip(items, tensors, strict=True))
        return [obj, others if type(key) is tuple else others[0]]


def _is_ours(function: types.FunctionType) -> bool:
    """Whether gradkiln has written a function. The user's own wrapper of a converter may do anything."""
    return str(function.__globals__.get("__name__")).startswith("gradkiln.")
