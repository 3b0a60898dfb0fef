"""The `Tensor` class: its attributes, and the ops that are its methods and operators."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradkiln._core.tensors import TensorBase, detached, grad_of, impl_of
from gradkiln._ops import (
    creation,
    exchange,
    history,
    indexing,
    inplace,
    pointwise,
    products,
    random,
    rearranging,
    reductions,
    subscripts,
    views,
)
from gradkiln._ops.arguments import CPU, Size, is_number, wrap_dim
from gradkiln._ops.inplace import in_place, in_place_view
from gradkiln.ir.layout import is_contiguous
from gradkiln.ir.types import BOOL, F16, F32, F64, I32, I64, Array, DType


def _operator(function: Callable[[Any, Any], Tensor], *, swapped: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            other = creation.tensor(other)
        elif not (isinstance(other, TensorBase) or is_number(other)):
            return NotImplemented
        return function(other, self) if swapped else function(self, other)

    return method


def _operators(
    function: Callable[..., Tensor],
) -> tuple[Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor], Callable[[Tensor, Any], Tensor]]:
    """Return the plain, reflected and augmented forms of an operator."""
    return _operator(function), _operator(function, swapped=True), _operator(in_place(function))


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor) -> Tensor:
        return views.to(self, dtype)

    method.__doc__ = f"Return the tensor as {dtype.name}: itself if it already is."
    return method


class _DefaultName:
    """The name of a tensor until one is assigned, which then lies among its ordinary attributes."""

    _numbers = itertools.count()

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if tensor is None:
            return self
        tensor._impl.name = tensor._impl.name or f"tensor_{next(self._numbers)}"
        return tensor._impl.name


class Tensor(TensorBase):
    """An array with a gradient history, as in PyTorch. Make one with `tensor`, `zeros`, `randn` and the like."""

    __slots__ = ()
    # NumPy's operators then leave `array * tensor` to this class.
    __array_priority__ = 1000
    device = CPU
    name = _DefaultName()

    def __init__(self, *data: Any) -> None:
        """Make a float32 tensor from nested lists, or an uninitialised one from sizes."""
        sizes = builtins.all(isinstance(item, int) for item in data) or isinstance(data[0], Size)
        self._impl = (creation.empty(*data or (0,)) if sizes else creation.tensor(*data, dtype=F32))._impl

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(impl_of(self).layout.shape)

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
        if grad is not None:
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
        return impl_of(self).family.edge is not None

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
        return edge and edge.node

    def size(self, dim: builtins.int | None = None) -> Any:
        """Return the shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[wrap_dim(dim, self.ndim)]

    def stride(self, dim: builtins.int | None = None) -> Any:
        """Return the distance in elements between neighbours along each dimension, or along one."""
        strides = impl_of(self).layout.strides
        return strides if dim is None else strides[wrap_dim(dim, self.ndim)]

    def dim(self) -> builtins.int:
        """Return the number of dimensions."""
        return self.ndim

    def numel(self) -> builtins.int:
        """Return the number of elements."""
        return impl_of(self).layout.numel

    def is_contiguous(self) -> builtins.bool:
        """Whether the elements lie in row-major order without gaps."""
        return is_contiguous(impl_of(self).layout)

    def is_floating_point(self) -> builtins.bool:
        """Whether the elements are floats."""
        return self.dtype.is_floating_point

    def cpu(self) -> Tensor:
        """Return the tensor itself, which is on the CPU."""
        return self

    def type_as(self, other: Tensor) -> Tensor:
        """Return the tensor in the dtype of `other`."""
        return views.to(self, other.dtype)

    def where(self, condition: Tensor, other: Any) -> Tensor:
        """Return this tensor where `condition` is true, and `other` elsewhere."""
        return pointwise.where(condition, self, other)

    def __len__(self) -> builtins.int:
        if not self.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d tensor")
        return iter(views.unbind(self))

    def __bool__(self) -> builtins.bool:
        return bool(exchange.scalar(self, "branching on a tensor", "choose between values with where()"))

    def __int__(self) -> builtins.int:
        return int(exchange.scalar(self, "int()"))

    def __float__(self) -> builtins.float:
        return float(exchange.scalar(self, "float()"))

    def __format__(self, spec: str) -> str:
        return format(exchange.scalar(self, "formatting"), spec) if not self.ndim else object.__format__(self, spec)

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> Array:
        return np.array(exchange.numpy(self), dtype, copy=copy)

    def __pos__(self) -> Tensor:
        return self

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

    item, tolist, numpy = exchange.item, exchange.tolist, exchange.numpy
    backward, requires_grad_ = history.backward, history.requires_grad_
    retain_grad, register_hook = history.retain_grad, history.register_hook
    copy_, fill_, zero_ = inplace.copy_, inplace.fill_, inplace.zero_
    uniform_, normal_ = random.uniform_, random.normal_
    view, view_as, expand, expand_as = views.view, views.view_as, views.expand, views.expand_as
    contiguous, to, repeat = views.contiguous, views.to, rearranging.repeat
    bool, int, long = _converter(BOOL), _converter(I32), _converter(I64)
    half, float, double = _converter(F16), _converter(F32), _converter(F64)

    abs, abs_ = pointwise.abs, in_place(pointwise.abs)
    add, add_ = pointwise.add, in_place(pointwise.add)
    addcdiv, addcdiv_ = pointwise.addcdiv, in_place(pointwise.addcdiv)
    addcmul, addcmul_ = pointwise.addcmul, in_place(pointwise.addcmul)
    bitwise_and, bitwise_and_ = pointwise.bitwise_and, in_place(pointwise.bitwise_and)
    bitwise_not, bitwise_not_ = pointwise.bitwise_not, in_place(pointwise.bitwise_not)
    bitwise_or, bitwise_or_ = pointwise.bitwise_or, in_place(pointwise.bitwise_or)
    bitwise_xor, bitwise_xor_ = pointwise.bitwise_xor, in_place(pointwise.bitwise_xor)
    ceil, ceil_ = pointwise.ceil, in_place(pointwise.ceil)
    clamp, clamp_ = pointwise.clamp, in_place(pointwise.clamp)
    cos, cos_ = pointwise.cos, in_place(pointwise.cos)
    div, div_ = pointwise.div, in_place(pointwise.div)
    eq, eq_ = pointwise.eq, in_place(pointwise.eq)
    erf, erf_ = pointwise.erf, in_place(pointwise.erf)
    exp, exp_ = pointwise.exp, in_place(pointwise.exp)
    expm1, expm1_ = pointwise.expm1, in_place(pointwise.expm1)
    floor, floor_ = pointwise.floor, in_place(pointwise.floor)
    floor_divide, floor_divide_ = pointwise.floor_divide, in_place(pointwise.floor_divide)
    fmod, fmod_ = pointwise.fmod, in_place(pointwise.fmod)
    ge, ge_ = pointwise.ge, in_place(pointwise.ge)
    gt, gt_ = pointwise.gt, in_place(pointwise.gt)
    isclose = pointwise.isclose
    isfinite = pointwise.isfinite
    isinf = pointwise.isinf
    isnan = pointwise.isnan
    le, le_ = pointwise.le, in_place(pointwise.le)
    lerp, lerp_ = pointwise.lerp, in_place(pointwise.lerp)
    log, log_ = pointwise.log, in_place(pointwise.log)
    log1p, log1p_ = pointwise.log1p, in_place(pointwise.log1p)
    logical_and, logical_and_ = pointwise.logical_and, in_place(pointwise.logical_and)
    logical_not, logical_not_ = pointwise.logical_not, in_place(pointwise.logical_not)
    logical_or, logical_or_ = pointwise.logical_or, in_place(pointwise.logical_or)
    logical_xor, logical_xor_ = pointwise.logical_xor, in_place(pointwise.logical_xor)
    lt, lt_ = pointwise.lt, in_place(pointwise.lt)
    masked_fill, masked_fill_ = pointwise.masked_fill, in_place(pointwise.masked_fill)
    maximum = pointwise.maximum
    minimum = pointwise.minimum
    mul, mul_ = pointwise.mul, in_place(pointwise.mul)
    ne, ne_ = pointwise.ne, in_place(pointwise.ne)
    neg, neg_ = pointwise.neg, in_place(pointwise.neg)
    pow, pow_ = pointwise.pow, in_place(pointwise.pow)
    reciprocal, reciprocal_ = pointwise.reciprocal, in_place(pointwise.reciprocal)
    relu, relu_ = pointwise.relu, in_place(pointwise.relu)
    remainder, remainder_ = pointwise.remainder, in_place(pointwise.remainder)
    round, round_ = pointwise.round, in_place(pointwise.round)
    rsqrt, rsqrt_ = pointwise.rsqrt, in_place(pointwise.rsqrt)
    sigmoid, sigmoid_ = pointwise.sigmoid, in_place(pointwise.sigmoid)
    sign, sign_ = pointwise.sign, in_place(pointwise.sign)
    sin, sin_ = pointwise.sin, in_place(pointwise.sin)
    sqrt, sqrt_ = pointwise.sqrt, in_place(pointwise.sqrt)
    square, square_ = pointwise.square, in_place(pointwise.square)
    sub, sub_ = pointwise.sub, in_place(pointwise.sub)
    tanh, tanh_ = pointwise.tanh, in_place(pointwise.tanh)
    trunc, trunc_ = pointwise.trunc, in_place(pointwise.trunc)

    all = reductions.all
    allclose = reductions.allclose
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    argsort = reductions.argsort
    cumsum, cumsum_ = reductions.cumsum, in_place(reductions.cumsum)
    equal = reductions.equal
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    norm = reductions.norm
    prod = reductions.prod
    softmax = reductions.softmax
    sort = reductions.sort
    std = reductions.std
    sum = reductions.sum
    topk = reductions.topk
    var = reductions.var

    chunk = views.chunk
    clone = views.clone
    detach, detach_ = views.detach, inplace.detach_
    diagonal = views.diagonal
    flatten = views.flatten
    narrow = views.narrow
    permute = views.permute
    reshape = views.reshape
    select = views.select
    split = views.split
    squeeze, squeeze_ = views.squeeze, in_place_view(views.squeeze)
    t, t_ = views.t, in_place_view(views.t)
    transpose, transpose_ = views.transpose, in_place_view(views.transpose)
    unbind = views.unbind
    unsqueeze, unsqueeze_ = views.unsqueeze, in_place_view(views.unsqueeze)

    flip = rearranging.flip
    roll = rearranging.roll
    tril, tril_ = rearranging.tril, in_place(rearranging.tril)
    triu, triu_ = rearranging.triu, in_place(rearranging.triu)

    bmm = products.bmm
    dot = products.dot
    matmul = products.matmul
    mm = products.mm

    gather = indexing.gather
    index_add, index_add_ = indexing.index_add, in_place(indexing.index_add)
    index_copy, index_copy_ = indexing.index_copy, in_place(indexing.index_copy)
    index_select = indexing.index_select
    scatter, scatter_ = indexing.scatter, in_place(indexing.scatter)
    scatter_add, scatter_add_ = indexing.scatter_add, in_place(indexing.scatter_add)

    index_put, index_put_ = subscripts.index_put, in_place(subscripts.index_put)

    multinomial = random.multinomial


TensorBase._concrete = Tensor
