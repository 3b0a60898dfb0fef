"""The `Tensor` class: its attributes and operators."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkiln._core.frames import at_users_line
from gradkiln._core.modes import modes
from gradkiln._core.pytorch import call_in_pytorch, refuse_pytorch
from gradkiln._core.tensors import TensorBase, detached, for_user, grad_of, impl_of
from gradkiln._core.viewability import decide_contiguous
from gradkiln._methods import Methods
from gradkiln._ops import (
    creation,
    exchange,
    history,
    pointwise,
    products,
    subscripts,
    views,
)
from gradkiln._ops.arguments import Size, is_number, wrap_dim
from gradkiln._ops.devices import DEVICES, device
from gradkiln._ops.dlpack import DL_CPU, DL_CUDA
from gradkiln._ops.foreign import cuda_interface
from gradkiln._ops.inplace import in_place
from gradkiln.ir.layout import is_contiguous
from gradkiln.ir.types import DTYPES, F32, Array, DType
from gradkiln.runtime.storage import CPU, CUDA


def _operator(function: Callable[[Any, Any], Tensor], *, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            other = creation.tensor(other)
        elif not (isinstance(other, TensorBase) or is_number(other)):
            refuse_pytorch(other, "an operand")
            return NotImplemented
        return function(other, self) if swapped else function(self, other)

    return at_users_line(method)


def _operators(
    function: Callable[..., Tensor],
) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    """Return the plain, reflected and augmented forms of an operator."""
    return _operator(function), _operator(function, swapped=True), _operator(in_place(function))


@dataclass(frozen=True)
class TypedTensor:
    """Stands for a class such as `FloatTensor`: it makes tensors of one dtype, and recognises them."""

    dtype: DType

    def __call__(self, *data: Any) -> Tensor:
        """Make a tensor from nested lists, or an uninitialised one from sizes."""
        if all(isinstance(item, int | np.integer | Size) for item in data):
            return creation.empty(*data or (0,), dtype=self.dtype)
        return creation.tensor(*data, dtype=self.dtype)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is self.dtype


_TYPE_NAMES = "Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"
TYPED = {f"{name}Tensor": TypedTensor(dtype) for name, dtype in zip(_TYPE_NAMES, DTYPES.values(), strict=True)}


class _DefaultName:
    """Makes up `Tensor.name`. It has no `__set__`, so a name that is assigned hides it."""

    _numbers = itertools.count()

    def __get__(self, tensor: Tensor | None, owner: object) -> Any:
        if tensor is None:
            return self
        if modes.trace and tensor._impl.trace is None:
            modes.trace.root.depend_on_identity(tensor)
        tensor._impl.name = tensor._impl.name or f"tensor_{next(self._numbers)}"
        return tensor._impl.name


class Tensor(Methods):
    """An array with a gradient history, as in PyTorch. Make one with `tensor`, `zeros`, `randn` and the like."""

    __slots__ = ()
    # NumPy's operators then leave `array * tensor` to this class.
    __array_priority__ = 1000
    name = _DefaultName()

    def __init__(self, *data: Any) -> None:
        """Make a float32 tensor from nested lists, or an uninitialised one from sizes."""
        self._impl = TypedTensor(F32)(*data)._impl

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        impl = impl_of(self)
        return Size(for_user(impl, impl.layout.shape))

    @property
    def ndim(self) -> builtins.int:
        """The number of dimensions."""
        return len(impl_of(self).layout.shape)

    @property
    def dtype(self) -> DType:
        """The element type."""
        dtype: DType = impl_of(self).storage.dtype
        return dtype

    @property
    def is_cuda(self) -> builtins.bool:
        """Whether the elements lie on the CUDA device."""
        return bool(impl_of(self).storage.device == CUDA)

    @property
    def device(self) -> device:
        """Where the elements lie."""
        return DEVICES[impl_of(self).storage.device]

    @property
    def T(self) -> Tensor:
        """A view with the dimensions reversed."""
        return views.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
        return views.transpose(self, -2, -1)

    @property
    def data(self) -> Tensor:
        """The same memory without history. Assigning to it makes this tensor a view of other memory."""
        return detached(self)

    @data.setter
    def data(self, data: Tensor) -> None:
        history.set_data(self, data)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward()` has accumulated, or None before any arrives."""
        grad: Tensor | None = grad_of(impl_of(self))
        if grad is not None and modes.trace is None:
            grad._impl.name = self._grad_name()
        return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        history.set_grad(self, grad)

    @grad.deleter
    def grad(self) -> None:
        history.set_grad(self, None)

    def gradient(self) -> Array | None:
        """Return a NumPy copy of `.grad`, or None."""
        value = self._grad_value()
        return None if value is None else value.copy()

    def _grad_value(self) -> Array | None:
        """Return the memory of `.grad` as an array, without a copy, or None."""
        return None if self.grad is None else exchange.numpy(self.grad, force=True)

    def _grad_name(self) -> str:
        """Return the name of `.grad`."""
        return f"{self.name}@GRAD"

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether gradients flow to this tensor."""
        return impl_of(self).view_base.edge is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: builtins.bool) -> None:
        history.requires_grad_(self, requires_grad)

    @property
    def is_leaf(self) -> builtins.bool:
        """Whether no recorded op made this tensor."""
        return impl_of(self).is_leaf

    @property
    def grad_fn(self) -> object:
        """An opaque record of the op that made this tensor, or None for a leaf."""
        edge = None if self.is_leaf else impl_of(self).edge()
        return edge.node if edge else None

    def size(self, dim: builtins.int | None = None) -> Any:
        """Return the shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[wrap_dim(dim, self.ndim)]

    def stride(self, dim: builtins.int | None = None) -> Any:
        """Return the distance in elements between neighbours along each dimension, or along one."""
        impl = impl_of(self)
        strides = for_user(impl, impl.layout.strides)
        return strides if dim is None else strides[wrap_dim(dim, self.ndim)]

    def dim(self) -> builtins.int:
        """Return the number of dimensions."""
        return self.ndim

    def numel(self) -> builtins.int:
        """Return the number of elements."""
        impl = impl_of(self)
        return for_user(impl, (impl.layout.numel,))[0]

    def is_contiguous(self) -> builtins.bool:
        """Whether the elements lie in row-major order without gaps."""
        layout = impl_of(self).layout
        return decide_contiguous(layout) if modes.trace else is_contiguous(layout)

    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def cpu(self) -> Tensor:
        """Return the tensor on the CPU."""
        return views.to(self, CPU)

    def pin_memory(self) -> Tensor:
        """Return the tensor itself; pinning is a hint."""
        return self

    def cuda(self, device: Any = None, non_blocking: builtins.bool = False) -> Tensor:
        """Return the tensor on the CUDA device."""
        return views.to(self, CUDA if device is None else device)

    def element_size(self) -> builtins.int:
        """Return the bytes of one element."""
        return self.dtype.itemsize

    def type(self, dtype: Any = None) -> Any:
        """Convert to a dtype, or to that of a class such as `FloatTensor`; without one, name the tensor's own."""
        if dtype is None:
            return f"gradkiln.{next(name for name, cls in TYPED.items() if cls.dtype is self.dtype)}"
        return views.to(self, dtype.dtype if isinstance(dtype, TypedTensor) else dtype)

    def split(self, split_size: builtins.int | Sequence[builtins.int], dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Cut a dimension into views of one size, the last perhaps smaller, or of the sizes listed."""
        return views.split(self, split_size, dim)

    def new(self, *data: Any) -> Tensor:
        """Make a tensor of this dtype from nested lists, or an uninitialised one from sizes."""
        return TypedTensor(self.dtype)(*data)

    def type_as(self, other: Tensor) -> Tensor:
        """Return the tensor in the dtype of `other`."""
        return views.to(self, other.dtype)

    def where(self, condition: Tensor, other: Any) -> Tensor:
        """Return this tensor where `condition` is true, and `other` elsewhere."""
        return pointwise.where(condition, self, other)

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return impl_of(self).layout.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iter(views.unbind(self))

    def __bool__(self) -> builtins.bool:
        instead = (
            "for `y = f(x) if t else g(x)`, write `y = gradkiln.cond(t, f, g, (x,))`. Choose between values with "
            "where(), and loop with gradkiln.while_loop()"
        )
        return bool(exchange.scalar(self, "branching on a tensor", instead))

    def __int__(self) -> builtins.int:
        return int(exchange.scalar(self, "int()"))

    def __float__(self) -> builtins.float:
        return float(exchange.scalar(self, "float()"))

    def __format__(self, spec: str) -> str:
        return format(exchange.scalar(self, "formatting"), spec) if not self.ndim else object.__format__(self, spec)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Array:
        return np.array(exchange.numpy(self), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]:
        return DL_CUDA if self.is_cuda else DL_CPU, 0

    def __contains__(self, element: Any) -> builtins.bool:
        return bool((self == element).any())

    def __pos__(self) -> Tensor:
        return self

    nelement, ndimension = numel, dim
    __dlpack__ = exchange.dlpack
    __cuda_array_interface__ = property(cuda_interface)
    __torch_function__: Any = classmethod(call_in_pytorch)
    __hash__ = object.__hash__
    __index__ = exchange.as_index
    __repr__ = exchange.describe
    __deepcopy__ = exchange.deepcopy
    __reduce__ = exchange.reduce
    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem
    __neg__, __abs__, __invert__ = pointwise.neg, pointwise.abs, pointwise.bitwise_not
    __add__, __radd__, __iadd__ = _operators(pointwise.add)
    __sub__, __rsub__, __isub__ = _operators(pointwise.sub)
    __mul__, __rmul__, __imul__ = _operators(pointwise.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(pointwise.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(pointwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(pointwise.remainder)
    __pow__, __rpow__, __ipow__ = _operators(pointwise.pow)
    __and__, __rand__, __iand__ = _operators(pointwise.bitwise_and)
    __or__, __ror__, __ior__ = _operators(pointwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(pointwise.bitwise_xor)
    __matmul__, __rmatmul__ = _operator(products.matmul), _operator(products.matmul, swapped=True)
    __eq__, __ne__ = _operator(pointwise.eq), _operator(pointwise.ne)  # type: ignore[assignment]
    __lt__, __le__ = _operator(pointwise.lt), _operator(pointwise.le)
    __gt__, __ge__ = _operator(pointwise.gt), _operator(pointwise.ge)


TensorBase._concrete = Tensor
