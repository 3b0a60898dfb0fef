"""Special functions, and the elementwise ops on signs, exponents and bits that the front-end has no name for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradkiln._core.recorder import Operand
from gradkiln._ops import special
from gradkiln._ops.pointwise import elementwise
from gradkiln._ops.special import is_negative, magnitude, with_gradients
from gradkiln._pytorch.operators.record import translates

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _formula(overloads: str, *, floating: bool = True) -> Callable[[Callable[..., Operand]], Callable[..., Operand]]:
    """Enter a function of operands that are promoted and broadcast."""

    def enter(formula: Callable[..., Operand]) -> Callable[..., Operand]:
        translates(overloads)(functools.partial(elementwise, formula, floating=floating))
        return formula

    return enter


for _name in ("acosh", "asinh", "atanh", "erfc", "erfinv", "hypot", "lgamma", "logaddexp"):
    _formula(_name)(getattr(special, _name))
_formula("special_erfcx")(special.erfcx)
_formula("special_ndtri")(special.ndtri)
_formula("digamma")(special.polygamma(0))
_formula("i0 special_modified_bessel_i0")(special.i0)
_formula("special_i1 special_modified_bessel_i1")(special.i1)
_formula("special_i0e")(special.i0e)
_formula("special_i1e")(special.i1e)
_formula("signbit", floating=False)(is_negative)


@translates("polygamma")
def _polygamma(order: int, x: Tensor) -> Tensor:
    return elementwise(special.polygamma(order), x, floating=True)


@_formula("copysign.Tensor copysign.Scalar")
@with_gradients(lambda g, a, y: g * a.eq(0).where(0, y / a), lambda g: g.full(0))
def _copysign(a: Operand, b: Operand) -> Operand:
    return is_negative(b).where(-magnitude(a), magnitude(a))


@_formula("angle")
@with_gradients(lambda g: g.full(0))
def _angle(x: Operand) -> Operand:
    return x.is_nan().where(x, (x < 0).where(math.pi, x.full(0)))


@_formula("fmax", floating=False)
def _fmax(a: Operand, b: Operand) -> Operand:
    return ((a >= b) | b.is_nan()).where(a, b)


@_formula("fmin", floating=False)
def _fmin(a: Operand, b: Operand) -> Operand:
    return ((a <= b) | b.is_nan()).where(a, b)


@with_gradients(lambda g, x: g / g.full(2).zip("pow", x.apply("exponent").cast(g.dtype)))
def _mantissa(x: Operand) -> Operand:
    return x.apply("mantissa")


@translates("frexp.Tensor")
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    return elementwise(_mantissa, x), elementwise(lambda a: a.apply("exponent"), x)


def _shifts(name: str, operator: str) -> str:
    overloads = [f"bitwise_{name}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    return " ".join([*overloads, f"{operator}.Tensor", f"{operator}.Scalar"])


def _power_of_two(places: Operand, bits: int) -> tuple[Operand, Operand]:
    """Return the factor of a shift, and where it moves fewer than so many bits."""
    fits = (places >= 0) & (places < bits)
    return places.full(2).zip("pow", fits.where(places, 0)), fits


@_formula(_shifts("left", "__lshift__"), floating=False)
def _shift_left(a: Operand, places: Operand) -> Operand:
    factor, fits = _power_of_two(places, 8 * a.dtype.itemsize)
    return fits.where(a * factor, 0)


@_formula(_shifts("right", "__rshift__"), floating=False)
def _shift_right(a: Operand, places: Operand) -> Operand:
    factor, fits = _power_of_two(places, 8 * a.dtype.itemsize - a.dtype.is_signed)
    # Inverting a negative number before and after makes the division round down.
    shifted = fits.where((a < 0).where(~a, a) / factor, 0)
    return (a < 0).where(~shifted, shifted)
