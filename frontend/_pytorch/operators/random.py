"""Random tensors. They are drawn from gradkiln's default generator."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradkiln._ops import creation, random
from gradkiln._ops.devices import memory_format as Format
from gradkiln._ops.devices import preserve_format
from gradkiln._ops.dtypes import finfo, iinfo
from gradkiln._pytorch.operators.record import translates
from gradkiln.ir.types import BOOL, DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


translates("rand rand.generator")(random.rand)
translates("randn randn.generator")(random.randn)
translates("randint randint.generator randint.low randint.low_generator")(random.randint)
translates("randperm randperm.generator")(random.randperm)
translates("multinomial")(random.multinomial)
translates("normal.float_float")(random.normal)


def _integers_from_(x: Tensor, low: int = 0, high: int | None = None) -> Tensor:
    """Without an end, draw up to the last integer of those that the type holds without a gap."""
    if high is None and x.dtype.is_floating_point:
        high = int(2 / finfo(x.dtype).eps) + 1
    elif high is None:
        high = 2 if x.dtype is BOOL else min(iinfo(x.dtype).max + 1, 2**63 - 1 + min(low, 0))
    return random.random_(x, low, high)


def _fills(overloads: str, fill: Callable[..., Tensor]) -> None:
    """Enter the ops that give a new tensor like their first argument, by the function that would fill that."""

    @translates(overloads)
    def translate(
        x: Tensor, *parameters: Any, dtype: DType | None = None, memory_format: Format | None = None, **options: Any
    ) -> Tensor:
        blank = creation.empty_like(x, dtype=dtype, memory_format=memory_format or preserve_format)
        return fill(blank, *parameters)


_fills("uniform rand_like rand_like.generator", random.uniform_)
_fills("normal_functional randn_like randn_like.generator", random.normal_)
_fills("bernoulli.p bernoulli.Tensor", random.bernoulli_)
_fills("exponential", random.exponential_)
_fills("random random.from", _integers_from_)
_fills("random.to randint_like randint_like.generator randint_like.low_dtype", random.random_)
_fills("randint_like.low_generator_dtype", random.random_)
translates("bernoulli")(random.bernoulli)
translates("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")(random.normal)
