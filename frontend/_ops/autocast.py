"""Which functions cast their operands within `autocast`, and to what. The rules are PyTorch's for the CPU."""

from __future__ import annotations

import enum
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from gradkiln._core.modes import Autocast, modes, switched
from gradkiln._core.tape import TapeNode
from gradkiln._core.tensors import TensorBase, clone_of, impl_of, read, shape_of
from gradkiln._ops.views import expand, to, without_repeats
from gradkiln.ir.graph import Value
from gradkiln.ir.op import VJP, opaque_op
from gradkiln.ir.types import F32, F64, DType
from gradkiln.runtime.storage import CPU

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


class Rule(enum.Enum):
    """The dtype that a function's operands get: the region's, float32, or float32 unless they agree."""

    LOWER = enum.auto()
    FLOAT32 = enum.auto()
    PROMOTE = enum.auto()


# By the names of the functions that `follows_autocast` decorates. `cat` and `stack` promote anyway, and
# `einsum` chooses for each step.
RULES = {
    **dict.fromkeys(("matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "prelu"), Rule.LOWER),
    **dict.fromkeys(("convolve", "convolve_transposed", "scaled_dot_product_attention"), Rule.LOWER),
    **dict.fromkeys(("prod", "trace", "polar", "view_as_complex", "_pad_from_border"), Rule.FLOAT32),
    **dict.fromkeys(("cross_entropy", "nll_loss", "kl_div", "mse_loss", "l1_loss", "smooth_l1_loss"), Rule.FLOAT32),
    **dict.fromkeys(("huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"), Rule.FLOAT32),
    "index_copy": Rule.PROMOTE,
}

# The gradient of a narrow float is float32 until it is stored. Rounding it lets the backward products be narrow too.
_ROUND_GRADIENT = opaque_op("autocast", VJP(lambda step: [step.grads[0].apply("cast", dtype=step.types[0].dtype)]))
# Equal states are one object, which a guard checks quickest.
_STATES = {modes.autocast: modes.autocast}


def enter_region(state: Autocast) -> None:
    """Begin a region in this thread."""
    modes.outer_autocasts, modes.autocast = (*modes.outer_autocasts, modes.autocast), _STATES.setdefault(state, state)


def leave_region() -> None:
    """End this thread's innermost region."""
    modes.outer_autocasts, modes.autocast = modes.outer_autocasts[:-1], modes.outer_autocasts[-1]


def without_autocast() -> switched:
    """Return a context in which no function casts its operands."""
    return switched(autocast=modes.autocast._replace(enabled=False))


def warn_of_fixed_dtypes(model: str) -> None:
    """Tell a user who calls an imported model within a region that it is not affected."""
    if modes.autocast.enabled:
        warnings.warn(
            f"autocast has no effect on {model}, whose graph fixes its dtypes; gradkiln.quantize() narrows its "
            'weights, and autocast("cpu", enabled=False) around the call silences this',
            stacklevel=2,
        )


def is_eligible(value: object) -> bool:
    """Whether autocast may convert a value: a floating-point tensor on the CPU, unless it is float64."""
    if not isinstance(value, TensorBase):
        return False
    impl = impl_of(value)
    return impl.type.dtype.is_floating_point and impl.type.dtype is not F64 and impl.storage.device == CPU


def is_autocast(value: object) -> bool:
    """Whether a region is open, and may convert a value."""
    return modes.autocast.enabled and is_eligible(value)


def with_rounded_gradient(edge: Value) -> Value:
    """Extend the history of a product's result, so that its gradient is rounded to its dtype."""
    return TapeNode(_ROUND_GRADIENT, (edge,), {}, (edge.type,)).edge()


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype:
        return x
    if (note := impl_of(x).storage.decoded) and x.dtype is F32:
        # A quantised weight is not rounded again, or no kernel could decode it.
        wide = clone_of(read(x))
        result = to(wide, dtype)
        impl_of(result).storage.decoded = note._replace(unrounded=impl_of(wide).storage)
        return result
    # Converting an expanded mask whole would take quadratic memory.
    once = x if x.requires_grad else without_repeats(x)
    return to(x, dtype) if once is x else expand(to(once, dtype), shape_of(x))


def _apply(rule: Rule, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = {x.dtype for x in (*args, *kwargs.values()) if is_eligible(x)}
    dtype = modes.autocast.dtype if rule is Rule.LOWER else F32
    if not found or (rule is Rule.PROMOTE and len(found) == 1):
        return function(*args, **kwargs)

    def operand(x: Any) -> Any:
        return _converted(x, dtype) if is_eligible(x) else x

    with without_autocast():
        result = function(*map(operand, args), **{name: operand(x) for name, x in kwargs.items()})
    if rule is Rule.LOWER and (edge := impl_of(result).edge()):
        impl_of(result).view_base.begin(with_rounded_gradient(edge))
    return result


def follows_autocast(function: _F) -> _F:
    """Let a function follow its rule. The functions that it calls in turn follow none."""
    rule = RULES[function.__name__]

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _apply(rule, function, args, kwargs) if modes.autocast.enabled else function(*args, **kwargs)

    return cast("_F", wrapper)
