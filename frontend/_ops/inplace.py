"""Writes. Every trailing-underscore method is its plain function followed by one write."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from gradkiln._core.frames import at_users_line
from gradkiln._core.grad_mode import GradMode
from gradkiln._core.impl import CUT_OFF, LEAF
from gradkiln._core.modes import modes
from gradkiln._core.tensors import TensorBase, check_writable, detached, impl_of, read, shape_of, write
from gradkiln._core.viewability import note_identity
from gradkiln._ops.arguments import as_number, category, check_fill
from gradkiln._ops.autocast import without_autocast
from gradkiln._ops.history import set_data
from gradkiln._ops.subscripts import assigned
from gradkiln._ops.views import without_repeats
from gradkiln.ir.layout import same_shape
from gradkiln.ir.types import U8, Scalar

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

_P = ParamSpec("_P")
_F = TypeVar("_F", bound=Callable[..., Any])


def _named_after(function: Callable[..., Tensor], method: _F) -> _F:
    method.__name__ = method.__qualname__ = f"{function.__name__}_"
    method.__doc__ = f"The in-place form of `{function.__name__}`."
    return method


def in_place(function: Callable[Concatenate[Tensor, _P], Tensor]) -> Callable[Concatenate[Tensor, _P], Tensor]:
    """Return the form of `function` that stores the result in its first argument."""
    name = f"{function.__name__}_"

    def method(self: Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        if modes.autocast.enabled:
            with without_autocast():
                return method(self, *args, **kwargs)
        result, type = read(function(self, *args, **kwargs)), impl_of(self).type
        if not same_shape(result.shape, type.shape):
            raise RuntimeError(f"{name}: a result of shape {list(result.shape)} does not fit shape {list(type.shape)}")
        if category(result.dtype) > category(type.dtype):
            raise RuntimeError(f"{name}: a result of dtype {result.dtype.name} cannot be cast to {type.dtype.name}")
        write(self, result.cast(type.dtype))
        return self

    return _named_after(function, at_users_line(method))


def in_place_view(function: Callable[Concatenate[Tensor, _P], Tensor]) -> Callable[Concatenate[Tensor, _P], Tensor]:
    """Return the form of the view `function` that gives its first argument the new shape."""

    def method(self: Tensor, /, *args: _P.args, **kwargs: _P.kwargs) -> Tensor:
        note_identity(self)
        impl = impl_of(self)
        if modes.grad_enabled and impl.view_base.role == LEAF:
            check_writable(impl)
        if impl.is_leaf and impl.view_base.role in (LEAF, CUT_OFF):
            set_data(self, function(detached(self), *args, **kwargs))
            return self
        with GradMode(True, inference=False):
            view = impl_of(function(self, *args, **kwargs))
        impl.move(view.layout, view.place)
        if edge := view.edge():
            impl.set_edge(edge)
        return self

    return _named_after(function, method)


def detach_(input: Tensor) -> Tensor:
    """Make the tensor a leaf without history."""
    note_identity(input)
    impl_of(input).restart(input, False)
    return input


def copy_(input: Tensor, src: Tensor | Scalar, non_blocking: bool = False) -> Tensor:
    """Replace the elements by those of `src`, converted and broadcast."""
    if isinstance(src, TensorBase) and src.ndim > input.ndim:
        raise RuntimeError(f"copy_: shape {list(src.shape)} does not broadcast to {list(input.shape)}")
    if input.dtype is U8 and not isinstance(src, TensorBase) and -256 < as_number(src) < 0:
        # As in PyTorch, a negative float wraps around here, though it cannot be assigned.
        src = int(src)
    write(input, assigned(src, input.dtype, shape_of(input)), from_old=False)
    return input


def fill_(input: Tensor, value: Tensor | Scalar) -> Tensor:
    """Set every element to a number or a 0-d tensor."""
    if isinstance(value, TensorBase) and value.ndim:
        raise RuntimeError(f"fill_ takes a number or a 0-d tensor, but got shape {list(value.shape)}")
    check_fill(value, input.dtype, impl_of(input).layout.numel)
    # One value can fill even elements that share memory.
    copy_(without_repeats(input, to_write=True), value)
    return input


def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(input, 0)
