"""Special functions of floats, as formulas in the IR's ops. Each has a gradient of its own, which is PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gradkiln._core.recorder import Operand, with_history
from gradkiln.ir.op import opaque_op, partials
from gradkiln.ir.types import BOOL, F32, F64, I32, I64

_HALF_ROOT_PI = math.sqrt(math.pi) / 2
# Beyond this, adding 1 to a square changes nothing.
_HUGE = 2.0**28
# The asymptotic series of the gamma functions are exact in float64 from here on, with these Bernoulli numbers.
_ASYMPTOTIC = 12
_BERNOULLI = [Fraction(text) for text in ("1/6", "-1/30", "1/42", "-1/30", "5/66", "-691/2730", "7/6", "-3617/510")]

_Formula = Callable[..., Operand]


def with_gradients(*rules: Callable[..., Any], in_float64: bool = False) -> Callable[[_Formula], _Formula]:
    """Give a formula a VJP for each operand, written as for `partials`. One operand is `x`, and two are `a` and `b`."""

    def decorate(formula: _Formula) -> _Formula:
        op = opaque_op(formula.__name__, partials("x" if len(rules) == 1 else "a b", *rules))

        @functools.wraps(formula)
        def function(*operands: Operand) -> Operand:
            dtype = operands[0].dtype
            result = formula(*(x.detached().cast(F64 if in_float64 else dtype) for x in operands))
            return with_history(result.cast(dtype), op, *operands)

        return function

    return decorate


def magnitude(x: Operand) -> Operand:
    """Return the absolute value."""
    return x.apply("abs")


def is_negative(x: Operand) -> Operand:
    """Tell which elements have their sign bit set."""
    if not x.dtype.is_floating_point:
        return x.full(False) if x.dtype is BOOL else x < 0
    return (x.apply("bitcast", dtype=I64) if x.dtype is F64 else x.cast(F32).apply("bitcast", dtype=I32)) < 0


def _odd(x: Operand, of_magnitude: Operand) -> Operand:
    return x.eq(0).where(x, (x < 0).where(-of_magnitude, of_magnitude))


def _polynomial(x: Operand, coefficients: Sequence[Any]) -> Operand:
    """The constant term comes first."""
    return functools.reduce(
        lambda total, c: total * x + float(c), coefficients[-2::-1], x.full(float(coefficients[-1]))
    )


@functools.cache
def _chebyshev_coefficients(function: Callable[[Any, Any], Any], degree: int) -> list[float]:
    import scipy.special

    return [float(c) for c in np.polynomial.chebyshev.chebinterpolate(lambda t: function(scipy.special, t), degree)]


def _interpolated(function: Callable[[Any, Any], Any], degree: int, t: Operand) -> Operand:
    """Evaluate, by Clenshaw's recurrence, a Chebyshev interpolant of a function of SciPy and of `t` in [-1, 1]."""
    first, *others = _chebyshev_coefficients(function, degree)
    twice, near, far = t * 2, t.full(0), t.full(0)
    for coefficient in reversed(others):
        near, far = twice * near - far + coefficient, near
    return t * near - far + first


def _folded(x: Operand, middle: float) -> Operand:
    """Map the numbers from 0 to infinity onto [-1, 1]."""
    return 1 - 2 * middle / (x + middle)


def _unfolded(t: Any, middle: float) -> Any:
    return middle * (1 + t) / (1 - t)


@with_gradients(lambda g, a, y: g * (a / y), lambda g, b, y: g * (b / y))
def hypot(a: Operand, b: Operand) -> Operand:
    """Return the root of the sum of squares, without overflow."""
    a, b = magnitude(a), magnitude(b)
    longer, shorter = a.zip("maximum", b), a.zip("minimum", b)
    ratio = shorter / longer.eq(0).where(1, longer)
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, longer * (ratio * ratio + 1).apply("sqrt"))


def _log_of_twice(x: Operand) -> Operand:
    return x.apply("log") + math.log(2)


@with_gradients(lambda g, x: g / (x * x + 1).apply("sqrt"))
def asinh(x: Operand) -> Operand:
    """Return the inverse hyperbolic sine."""
    a = magnitude(x)
    return _odd(x, (a > _HUGE).where(_log_of_twice(a), (a + a * a / ((a * a + 1).apply("sqrt") + 1)).apply("log1p")))


@with_gradients(lambda g, x: g / ((x - 1) * (x + 1)).apply("sqrt"))
def acosh(x: Operand) -> Operand:
    """Return the inverse hyperbolic cosine."""
    excess = (x < 1).where(math.nan, x - 1)
    return (x > _HUGE).where(_log_of_twice(x), (excess + (excess * (x + 1)).apply("sqrt")).apply("log1p"))


@with_gradients(lambda g, x: g / ((1 - x) * (x + 1)))
def atanh(x: Operand) -> Operand:
    """Return the inverse hyperbolic tangent."""
    return (x.apply("log1p") - (-x).apply("log1p")) * 0.5


def _flat_erfcx(special: Any, t: Any) -> Any:
    return special.erfcx(_unfolded(t, 4)) * (_unfolded(t, 4) + 0.5)


def _erfcx_of_positive(x: Operand) -> Operand:
    return _interpolated(_flat_erfcx, 24, _folded(x, 4)) / (x + 0.5)


@with_gradients(lambda g, x, y: g * (x * y * 2 - 1 / _HALF_ROOT_PI), in_float64=True)
def erfcx(x: Operand) -> Operand:
    """Return `exp(x²) erfc(x)`."""
    scaled = _erfcx_of_positive(magnitude(x))
    return (x < 0).where((x * x).exp() * 2 - scaled, scaled)


@with_gradients(lambda g, x: g * ((-x * x).exp() * (-1 / _HALF_ROOT_PI)), in_float64=True)
def erfc(x: Operand) -> Operand:
    """Return `1 - erf(x)`, without cancellation."""
    return (x < 1).where(1 - x.apply("erf"), _erfcx_of_positive(magnitude(x)) * (-x * x).exp())


def _inverse_erf(p: Operand, complement: Operand) -> Operand:
    """Solve `erf(x) = p` for `p` from 0 to 1. The `complement` is `1 - p`, and has the digits that matter near 1."""
    # Winitzki's approximation has two digits, and each of Newton's steps doubles them.
    width = -(complement * (p + 1)).apply("log")
    shift = 2 / (math.pi * 0.147) - width * 0.5
    tail = ((shift * shift + width / 0.147).apply("sqrt") - shift).apply("sqrt")
    centre = p * (p * p * (math.pi / 12) + 1) * _HALF_ROOT_PI
    for _ in range(3):
        scaled = _erfcx_of_positive(tail)
        tail = tail + (scaled.apply("log") - tail * tail - complement.apply("log")) * scaled * _HALF_ROOT_PI
        centre = centre - (centre.apply("erf") - p) * (centre * centre).exp() * _HALF_ROOT_PI
    return (p < 0.5).where(centre, complement.eq(0).where(math.inf, tail))


@with_gradients(lambda g, y: g * ((y * y).exp() * _HALF_ROOT_PI), in_float64=True)
def erfinv(x: Operand) -> Operand:
    """Return the inverse of the error function."""
    return _odd(x, _inverse_erf(magnitude(x), 1 - magnitude(x)))


@with_gradients(lambda g, y: g * ((y * y * 0.5).exp() * math.sqrt(2 * math.pi)), in_float64=True)
def ndtri(x: Operand) -> Operand:
    """Return the inverse of the standard normal distribution function."""
    centred = x * 2 - 1
    return _odd(centred, _inverse_erf(magnitude(centred), x.zip("minimum", 1 - x) * 2) * math.sqrt(2))


def _reduced_angle(x: Operand) -> Operand:
    """Return `π x` less the nearest multiple of π."""
    return (x - x.apply("rint")) * math.pi


def _polygamma_of_positive(order: int, x: Operand) -> Operand:
    """Sum Hurwitz's series: some terms one by one, and the rest by the formula of Euler and Maclaurin."""
    steps = _ASYMPTOTIC + order

    def power(base: Operand, exponent: int) -> Operand:
        return 1 / base if exponent == 1 else base.zip("pow", -exponent)

    far = x + steps
    terms = [b * math.perm(order + 2 * k - 1, 2 * k - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    total = power(far, order + 1) * (_polynomial(1 / (far * far), terms) / far + 0.5)
    total = total + (power(far, order) / order if order else -far.apply("log"))
    for step in reversed(range(steps)):
        total = total + power(x + step if step else x, order + 1)
    return total * float((-1) ** (order + 1) * math.factorial(order))


@functools.cache
def polygamma(order: int) -> _Formula:
    """Return that derivative of the digamma function."""
    # Each derivative of the cotangent is a polynomial in it.
    derivative = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        derivative = derivative.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])

    @with_gradients(lambda g, x: g * polygamma(order + 1)(x), in_float64=True)
    def polygamma_function(x: Operand) -> Operand:
        positive, angle = _polygamma_of_positive(order, (x < 0).where(1 - x, x)), _reduced_angle(x)
        reflected = positive * (-1) ** order - _polynomial(
            angle.apply("cos") / angle.apply("sin"), list(derivative.coef)
        )
        at_poles = (-1) ** (order + 1) * math.inf if order else math.nan
        return (x < 0).where(angle.eq(0).where(at_poles, reflected), positive)

    return polygamma_function


def _flat_lgamma(special: Any, t: Any) -> Any:
    x = 1.5 + t / 2
    return special.gammaln(x) / ((x - 1) * (x - 2))


def _lgamma_of_positive(x: Operand) -> Operand:
    fraction = x - x.apply("floor")
    factors = (x < 1).where(1 / x, 1)
    for whole in range(1, _ASYMPTOTIC - 1):
        factors = (x >= whole + 1).where(factors * (fraction + whole), factors)
    # Taking out the zeros at 1 and 2 keeps the digits of the results beside them.
    near = _interpolated(_flat_lgamma, 22, fraction * 2 - 1) * fraction * (fraction - 1) + factors.apply("log")
    series = _polynomial(1 / (x * x), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / x
    far = (x - 0.5) * (x.apply("log") - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    return (x < _ASYMPTOTIC).where(near, far)


@with_gradients(lambda g, x: g * polygamma(0)(x), in_float64=True)
def lgamma(x: Operand) -> Operand:
    """Return the logarithm of the gamma function's magnitude."""
    positive = _lgamma_of_positive((x < 0).where(1 - x, magnitude(x)))
    reflected = math.log(math.pi) - magnitude(_reduced_angle(x).apply("sin")).apply("log") - positive
    return magnitude(x).eq(math.inf).where(math.inf, (x < 0).where(reflected, positive))


def _flat_i0e(special: Any, t: Any) -> Any:
    return special.i0e(_unfolded(t, 4)) * np.sqrt(_unfolded(t, 4) + 1)


def _flat_i1e(special: Any, t: Any) -> Any:
    x = _unfolded(t, 4)
    return special.i1e(x) * (x + 1) ** 1.5 / x


@with_gradients(lambda g, x, y: g * (i1e(x) - x.apply("sign") * y), in_float64=True)
def i0e(x: Operand) -> Operand:
    """Return the modified Bessel function of order 0, over `exp(|x|)`."""
    return _interpolated(_flat_i0e, 56, _folded(magnitude(x), 4)) / (magnitude(x) + 1).apply("sqrt")


def _slope_of_order_1(x: Operand, order_0: Operand, order_1: Operand) -> Operand:
    return x.eq(0).where(0.5, order_0 - order_1 / x.eq(0).where(1, x))


@with_gradients(lambda g, x, y: g * (_slope_of_order_1(x, i0e(x), y) - x.apply("sign") * y), in_float64=True)
def i1e(x: Operand) -> Operand:
    """Return the modified Bessel function of order 1, over `exp(|x|)`."""
    a = magnitude(x)
    return _odd(x, _interpolated(_flat_i1e, 56, _folded(a, 4)) / ((1 / a + 1) * (a + 1).apply("sqrt")))


@with_gradients(lambda g, x: g * i1(x), in_float64=True)
def i0(x: Operand) -> Operand:
    """Return the modified Bessel function of order 0."""
    return i0e(x) * magnitude(x).exp()


@with_gradients(lambda g, x, y: g * _slope_of_order_1(x, i0(x), y), in_float64=True)
def i1(x: Operand) -> Operand:
    """Return the modified Bessel function of order 1."""
    return i1e(x) * magnitude(x).exp()


@with_gradients(lambda g, a, b: g / ((b - a).exp() + 1), lambda g, a, b: g / ((a - b).exp() + 1))
def logaddexp(a: Operand, b: Operand) -> Operand:
    """Return `log(exp(a) + exp(b))`."""
    return a.zip("maximum", b) + (-a.eq(b).where(0, magnitude(a - b))).exp().apply("log1p")
