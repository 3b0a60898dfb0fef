"""The ops that are methods of `Tensor`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from gradkiln._core.tensors import TensorBase
from gradkiln._ops import (
    creation,
    derived,
    devices,
    exchange,
    history,
    indexing,
    inplace,
    pointwise,
    products,
    random,
    rearranging,
    reductions,
    selections,
    shapes,
    subscripts,
    views,
)
from gradkiln._ops.inplace import in_place, in_place_view
from gradkiln.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, DType

if TYPE_CHECKING:
    from gradkiln._tensor import Tensor


def _converter(dtype: DType) -> Callable[[Tensor], Tensor]:
    def method(self: Tensor, *, memory_format: devices.memory_format = devices.preserve_format) -> Tensor:
        return views.to(self, dtype, memory_format=memory_format)

    method.__doc__ = f"Return the tensor as {dtype.name}: itself if it already is."
    return method


class Methods(TensorBase):
    """Each op, and its in-place form where PyTorch has one."""

    __slots__ = ()

    item, tolist, numpy = exchange.item, exchange.tolist, exchange.numpy
    data_ptr = exchange.data_ptr
    new_empty = creation.like_self(creation.empty)
    new_full = creation.like_self(creation.full)
    new_ones = creation.like_self(creation.ones)
    new_tensor = creation.like_self(creation.tensor)
    new_zeros = creation.like_self(creation.zeros)
    byte, char, short = _converter(U8), _converter(I8), _converter(I16)
    backward, requires_grad_ = history.backward, history.requires_grad_
    retain_grad, register_hook = history.retain_grad, history.register_hook
    copy_, fill_, zero_ = inplace.copy_, inplace.fill_, inplace.zero_
    uniform_, normal_ = random.uniform_, random.normal_
    view, view_as, expand, expand_as = views.view, views.view_as, views.expand, views.expand_as
    contiguous, to, repeat = views.contiguous, views.to, rearranging.repeat
    bool, int, long = _converter(BOOL), _converter(I32), _converter(I64)
    half, bfloat16, float, double = _converter(F16), _converter(BF16), _converter(F32), _converter(F64)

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
    count_nonzero = reductions.count_nonzero
    cumprod, cumprod_ = reductions.cumprod, in_place(reductions.cumprod)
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
    squeeze, squeeze_ = views.squeeze, in_place_view(views.squeeze)
    t, t_ = views.t, in_place_view(views.t)
    transpose, transpose_ = views.transpose, in_place_view(views.transpose)
    unfold = views.unfold
    unbind = views.unbind
    unsqueeze, unsqueeze_ = views.unsqueeze, in_place_view(views.unsqueeze)

    flip = rearranging.flip
    roll = rearranging.roll
    tril, tril_ = rearranging.tril, in_place(rearranging.tril)
    triu, triu_ = rearranging.triu, in_place(rearranging.triu)

    bmm = products.bmm
    addmm, addmm_ = products.addmm, in_place(products.addmm)
    baddbmm, baddbmm_ = products.baddbmm, in_place(products.baddbmm)
    mv = products.mv
    outer = products.outer
    dot = products.dot
    matmul = products.matmul
    mm = products.mm

    gather = indexing.gather
    index_add, index_add_ = indexing.index_add, in_place(indexing.index_add)
    index_copy, index_copy_ = indexing.index_copy, in_place(indexing.index_copy)
    index_fill, index_fill_ = indexing.index_fill, in_place(indexing.index_fill)
    index_select = indexing.index_select
    scatter, scatter_ = indexing.scatter, in_place(indexing.scatter)
    scatter_add, scatter_add_ = indexing.scatter_add, in_place(indexing.scatter_add)

    argwhere, nonzero = selections.argwhere, selections.nonzero
    bincount = selections.bincount
    masked_scatter, masked_scatter_ = selections.masked_scatter, in_place(selections.masked_scatter)
    masked_select = selections.masked_select
    unique, unique_consecutive = selections.unique, selections.unique_consecutive

    index_put, index_put_ = subscripts.index_put, in_place(subscripts.index_put)

    bernoulli, bernoulli_ = random.bernoulli, random.bernoulli_
    exponential_, random_ = random.exponential_, random.random_
    multinomial = random.multinomial

    acos, acos_ = derived.acos, in_place(derived.acos)
    asin, asin_ = derived.asin, in_place(derived.asin)
    atan, atan_ = derived.atan, in_place(derived.atan)
    atan2, atan2_ = derived.atan2, in_place(derived.atan2)
    clamp_max, clamp_max_ = derived.clamp_max, in_place(derived.clamp_max)
    clamp_min, clamp_min_ = derived.clamp_min, in_place(derived.clamp_min)
    cosh, cosh_ = derived.cosh, in_place(derived.cosh)
    exp2, exp2_ = derived.exp2, in_place(derived.exp2)
    frac, frac_ = derived.frac, in_place(derived.frac)
    log10, log10_ = derived.log10, in_place(derived.log10)
    log2, log2_ = derived.log2, in_place(derived.log2)
    nan_to_num, nan_to_num_ = derived.nan_to_num, in_place(derived.nan_to_num)
    sinh, sinh_ = derived.sinh, in_place(derived.sinh)
    tan, tan_ = derived.tan, in_place(derived.tan)
    clip, clip_ = clamp, clamp_

    broadcast_to = shapes.broadcast_to
    diag = shapes.diag
    movedim = shapes.movedim
    repeat_interleave = shapes.repeat_interleave
    reshape_as = shapes.reshape_as
    tile = shapes.tile
    trace = shapes.trace
    unflatten = shapes.unflatten
    swapaxes, swapaxes_ = shapes.swapaxes, in_place_view(shapes.swapaxes)
