"""A tensor's data as Python and NumPy see it. None of this can be traced."""

from __future__ import annotations

import copy
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from gradkiln._backend.devices import storage_of
from gradkiln._core.impl import TensorImpl
from gradkiln._core.modes import modes
from gradkiln._core.tensors import array_of, detached, impl_of, new_tensor
from gradkiln._ops.creation import tensor
from gradkiln._ops.dlpack import capsule_of
from gradkiln._ops.foreign import cuda_capsule
from gradkiln.ir.types import BOOL, F32, I64, Array
from gradkiln.runtime.storage import address_of

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

_RETURN_IT = "return the tensor and read it outside"


def scalar(input: Tensor, what: str, instead: str = _RETURN_IT) -> Any:
    """Return the only element."""
    array = array_of(input, what, instead)
    if array.size != 1:
        raise RuntimeError(f"{what} needs a tensor of one element, but this one has shape {list(array.shape)}")
    return array.item()


def item(input: Tensor) -> Any:
    """Return the only element as a Python number."""
    return scalar(input, "item()")


def as_index(input: Tensor) -> int:
    """Return the only element of an integer tensor."""
    if input.dtype.is_floating_point or input.numel() != 1:
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(
        scalar(input, "using a tensor as a Python integer", "give the tensor itself to the op that takes a size")
    )


def tolist(input: Tensor) -> Any:
    """Return the elements as nested lists."""
    return array_of(input, "tolist()", _RETURN_IT).tolist()


def numpy(input: Tensor, *, force: bool = False) -> Array:
    """Return an array that shares the tensor's memory. Backward does not see writes through it."""
    array = array_of(input, "conversion to NumPy", _RETURN_IT)
    if input.is_cuda and not force:
        raise TypeError("can't convert a CUDA tensor to NumPy; use tensor.cpu() to copy it to the host first")
    if input.requires_grad and modes.grad_enabled and not force:
        raise RuntimeError("can't call numpy() on a Tensor that requires grad; use tensor.detach().numpy()")
    return array


def dlpack(input: Tensor, **options: Any) -> Any:
    """Return a DLPack capsule that shares the tensor's memory."""
    if input.requires_grad:
        raise BufferError("can't export a tensor that requires grad; use tensor.detach()")
    if input.is_cuda:
        return cuda_capsule(input, **options)
    return capsule_of(array_of(input, "DLPack export", _RETURN_IT), **options)


def to_pytorch(input: Tensor) -> Any:
    """Return a PyTorch tensor without history, on the same memory unless that is read-only. PyTorch must be loaded."""
    shared = detached(input) if impl_of(input).storage.writable else tensor(input)
    return sys.modules["torch"].from_dlpack(dlpack(shared))


def data_ptr(input: Tensor) -> int:
    """Return the address of the first element."""
    if input.is_cuda and modes.trace is None:
        return impl_of(input).bind()[1]
    return address_of(array_of(input, "data_ptr()", _RETURN_IT))


def describe(input: Tensor) -> str:
    """Return the text of a tensor or, while tracing, of its type."""
    impl = input._impl
    if impl.trace is not None or modes.trace is not None:
        return f"tensor(<traced {impl.type}>)"
    array = array_of(input, "repr()", _RETURN_IT)
    shown = array.astype(np.float32) if input.dtype.is_narrow else array
    parts = [
        np.array2string(
            shown,
            precision=4,
            separator=", ",
            prefix="tensor(",
            floatmode="maxprec_equal",
            suppress_small=bool(shown.size and abs(shown * 1.0).max() > 1e-3),
        )
    ]
    if not array.size and array.ndim != 1:
        parts.append(f"size={array.shape}")
    if input.is_cuda:
        parts.append("device='cuda:0'")
    if input.dtype not in (F32, I64, BOOL):
        parts.append(f"dtype={input.dtype}")
    if input.requires_grad:
        parts.append("requires_grad=True" if input.is_leaf else f"grad_fn={input.grad_fn}")
    return f"tensor({', '.join(parts)})"


def _check_leaf(input: Tensor, what: str) -> None:
    array_of(input, what, "do that outside, or use clone()")
    if not input.is_leaf:
        raise RuntimeError(f"{what} supports only leaf tensors; detach() this one first")


def deepcopy(input: Tensor, memo: dict[int, Any]) -> Tensor:
    """Copy a leaf with its gradient. Tensors that shared memory share the copy of it."""
    _check_leaf(input, "deepcopy")
    impl = impl_of(input)
    if id(impl.storage) not in memo:
        memo[id(impl.storage)] = storage_of(impl.storage.array.copy(), impl.storage.dtype), impl.storage
    result = new_tensor(TensorImpl.new_base(memo[id(impl.storage)][0], impl.layout, None), type(input))
    memo[id(input)] = result.requires_grad_(input.requires_grad)
    result.grad = copy.deepcopy(input.grad, memo)
    vars(result).update(copy.deepcopy(vars(input), memo))
    return result


def _rebuild(cls: type[Tensor], array: Array, requires_grad: bool, device: str = "cpu") -> Tensor:
    return detached(tensor(array, device=device), cls).requires_grad_(requires_grad)


def reduce(input: Tensor) -> tuple[Any, ...]:
    """Describe a tensor's elements for pickle."""
    array = array_of(input, "pickling", _RETURN_IT)
    return _rebuild, (type(input), array, input.requires_grad, str(input.device)), vars(input) or None
