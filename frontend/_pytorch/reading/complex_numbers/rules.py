"""Complex ops as PyTorch's real ones. A rule takes an op's arguments, with a `Complex` for each complex tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from gradkiln._pytorch.reading.plain import Lacking


@dataclass(frozen=True)
class Complex:
    """Two real tensors of one shape and dtype."""

    real: Any
    imag: Any

    def map(self, function: Callable[[Any], Any]) -> Complex:
        """Apply a function to both parts."""
        return Complex(function(self.real), function(self.imag))


def _promoted(x: Any, dtype: Any) -> Complex:
    """Return a tensor or a number with parts of that dtype."""
    if isinstance(x, torch.Tensor):
        return Complex(x.to(dtype), torch.zeros_like(x, dtype=dtype))
    if isinstance(x, Complex):
        return x.map(lambda part: part.to(dtype))
    return Complex(x.real, x.imag) if isinstance(x, complex) else Complex(x, 0)


def _on_each_part(op: Any, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply an op that is linear in its tensors, and whose numbers are no elements."""

    def part(name: str, x: Any) -> Any:
        if isinstance(x, Complex | torch.Tensor):
            return getattr(_promoted(x, dtype), name)
        return x.to_real() if isinstance(x, torch.dtype) else x

    both = [tree_map(functools.partial(part, name), (args, kwargs)) for name in ("real", "imag")]
    return tree_map(Complex, *(op(*positional, **named) for positional, named in both))


def _indexed(op: Any, dtype: Any, z: Complex, *where: Any, **options: Any) -> Complex:
    if any(getattr(index, "dtype", None) in (torch.bool, torch.uint8) for index in tree_leaves(where)):
        raise Lacking("it selects complex numbers by a mask")
    return z.map(lambda part: op(part, *where, **options))


def _times(a: Complex, b: Complex, product: Callable[[Any, Any], Any] = torch.mul) -> Complex:
    return Complex(product(a.real, b.real) - product(a.imag, b.imag), product(a.real, b.imag) + product(a.imag, b.real))


def _product(op: Any, dtype: Any, a: Any, b: Any) -> Complex:
    return _times(_promoted(a, dtype), _promoted(b, dtype), op.overloadpacket)


def _sum(op: Any, dtype: Any, a: Any, b: Any, alpha: Any = 1) -> Complex:
    a, b = _promoted(a, dtype), _promoted(b, dtype)
    if isinstance(alpha, complex):
        raise Lacking("its factor is complex")
    return Complex(op.overloadpacket(a.real, b.real, alpha=alpha), op.overloadpacket(a.imag, b.imag, alpha=alpha))


def _quotient(op: Any, dtype: Any, a: Any, b: Any) -> Complex:
    if isinstance(b, Complex | complex):
        raise Lacking("its divisor is complex")
    return a.map(lambda part: part.to(dtype) / b)  # type: ignore[no-any-return]


def _converted(op: Any, dtype: Any, x: Any, /, **options: Any) -> Any:
    if options.get("dtype") is torch.bool:
        return (x.real != 0) | (x.imag != 0)
    is_complex = options.get("dtype") is None or options["dtype"].is_complex
    return _promoted(x, dtype) if is_complex else x.real.to(dtype)


def _padded(op: Any, dtype: Any, z: Complex, amounts: Any, value: Any = 0) -> Complex:
    fill = _promoted(value, dtype)
    return Complex(op(z.real, amounts, fill.real), op(z.imag, amounts, fill.imag))


def _conjugate(op: Any, dtype: Any, z: Complex | complex) -> Complex:
    if isinstance(z, complex):
        z = _promoted(z, dtype).map(lambda part: torch.full((), part, dtype=dtype))
    return Complex(z.real, -z.imag)


def _polar(length: Any, angle: Any) -> Complex:
    return Complex(length * angle.cos(), length * angle.sin())


def _off_zero(z: Complex) -> tuple[Any, Any]:
    """Return where a number is 0, and its length, which is 1 there. PyTorch's gradients are 0 at the origin."""
    is_zero = (z.real == 0) & (z.imag == 0)
    return is_zero, torch.hypot(z.real.masked_fill(is_zero, 1), z.imag)


def _length(z: Complex) -> Any:
    is_zero, length = _off_zero(z)
    return length.masked_fill(is_zero, 0)


def _direction(z: Complex) -> Complex:
    is_zero, length = _off_zero(z)
    return z.map(lambda part: (part / length).masked_fill(is_zero, 0))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, dtype, *args: function(*args)


_LINEAR = """
alias detach clone neg expand unsqueeze squeeze squeeze.dim squeeze.dims permute t transpose.int slice.Tensor select.int
split.Tensor split_with_sizes unbind.int unfold cat stack flip roll repeat sum sum.dim_IntList mean mean.dim zeros
new_zeros zeros_like slice_scatter select_scatter slice_backward select_backward unfold_backward
"""

# By the ops' names in the table. Each first takes the overload, and the real dtype of its result.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_LINEAR.split(), _on_each_part),
    **dict.fromkeys(("mul.Tensor", "mul.Scalar", "mm", "bmm"), _product),
    **dict.fromkeys(("add.Tensor", "add.Scalar", "sub.Tensor", "sub.Scalar"), _sum),
    **dict.fromkeys(("div.Tensor", "div.Scalar"), _quotient),
    **dict.fromkeys(("_conj", "_conj_physical"), _conjugate),
    **dict.fromkeys(("index.Tensor", "index_select", "gather"), _indexed),
    **dict.fromkeys(("view", "_unsafe_view"), _plain(lambda z, shape: z.map(lambda part: part.reshape(shape)))),
    "_assert_tensor_metadata": lambda *args, **kwargs: None,
    "_to_copy": _converted,
    "constant_pad_nd": _padded,
    "copy": lambda op, dtype, z, source, *_: _promoted(source, dtype).map(lambda part: part.expand(z.real.shape)),
    "view_as_complex": _plain(lambda x: Complex(*x.unbind(-1))),
    "view_as_real": _plain(lambda z: torch.stack([z.real, z.imag], -1)),
    "real": _plain(lambda z: z.real),
    "imag": _plain(lambda z: z.imag),
    "complex": _plain(lambda *parts: Complex(*torch.broadcast_tensors(*parts))),
    "polar": _plain(_polar),
    "exp": _plain(lambda z: _polar(z.real.exp(), z.imag)),
    "abs": _plain(_length),
    "sgn": _plain(_direction),
    "angle": _plain(lambda z: torch.atan2(z.imag, z.real)),
}
