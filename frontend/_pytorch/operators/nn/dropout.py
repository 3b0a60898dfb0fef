"""Dropout, which draws from gradkiln's generator."""

from __future__ import annotations

from gradkiln._core.tensors import impl_of, read, wrap
from gradkiln._ops.creation import ones_like
from gradkiln._ops.pointwise import elementwise
from gradkiln._pytorch.operators.record import translates
from gradkiln._tensor import Tensor
from gradkiln.ir.types import BOOL
from gradkiln.nn import functional
from gradkiln.nn.functional._dropout import dropout_mask, masked_and_scaled, shared_dropout

translates("dropout")(functional.dropout)


@translates("feature_dropout")
def _feature_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return shared_dropout(input, p, train, False, input.ndim - 2)


@translates("native_dropout")
def _native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.clone(), ones_like(input, dtype=BOOL)
    x, layout = read(input), impl_of(input).layout
    kept = dropout_mask(x, p)
    return wrap(masked_and_scaled(x, kept, p), layout), wrap(kept, layout)


@translates("native_dropout_backward")
def _native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    return elementwise(lambda g, kept: g * (kept * scale), grad, mask)
