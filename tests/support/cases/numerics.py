"""Special values, integer arithmetic, rounding, empty tensors and strides."""

import math

import numpy as np

from cases.data import wave


def case_cancelling_terms_keep_nan(T, jit):
    """x - x, x * 0, x / x and x == x are not constants when x can be inf, NaN or zero."""

    def f(x):
        y = x * math.inf
        return x - x, y - y, x * 0, x / x, x == x, T.zeros_like(x) * x, (x * 0).sum()

    g = jit(f)
    odd = T.tensor([2.0, math.inf, -math.inf, math.nan, 0.0])
    return {"plain": list(g(T.tensor(wave(5)))), "odd": list(g(odd))}


def case_sign_of_zero_follows_ieee(T, jit):
    """Adding zero, negating and rounding give the IEEE sign of zero, shown here as +inf or -inf."""

    def f(x):
        z = x.trunc()
        return [1 / v for v in (z, z + 0.0, z + T.zeros_like(z), z - 0.0, -z, 0.0 - z, z * -0.0, z.abs())]

    g = jit(f)
    x = np.tile(np.array([-0.4, 0.4, -0.0, 0.0, -2.5], dtype=np.float32), 7)
    return {"out1": g(T.tensor(x)), "out2": g(T.tensor(-x))}


def case_float_constants_keep_every_bit(T, jit):
    """Literals reach the kernel exactly, in float32 and float64, non-finite ones included."""
    consts = (2 / 3, 1 / math.sqrt(96), math.pi / 7, 1 + 2.0**-23, 1 + 2.0**-52)

    def f(one, exact):
        same = T.stack([one * c for c in consts]) == exact
        return same, T.where(same, exact, math.nan), exact.masked_fill(same, -math.inf), one * math.nan

    g = jit(f)
    res = {}
    for dt in (np.float32, np.float64):
        for k in (1, 2):
            one = T.tensor(np.array(k, dtype=dt))
            res[f"{dt.__name__}_{k}"] = list(g(one, T.tensor(np.array(consts, dtype=dt) * k)))
    return res


def case_padding_does_not_commute_with_pointwise_ops(T, jit):
    """Padded or concatenated positions hold the pad value, not a pointwise op applied to it."""

    def f(x):
        pad = T.nn.functional.pad
        return (
            pad(1 / x, (2, 1)),
            pad(x.log(), (0, 3)).sum(-1),
            pad(x, (1, 1)).exp(),
            T.cat([x.rsqrt(), x.cos()], 1),
            pad(-x, (1, 0), value=-9.0).amax(-1),
        )

    g = jit(f)
    return {f"out{k}": list(g(T.tensor(wave((2, 5), k) + 2))) for k in range(2)}


def case_float_floor_division_near_whole_quotients(T, jit):
    """Float // follows the exact quotient, not the floor of the rounded one."""

    def f(a, b):
        return a // b, T.div(a, b, rounding_mode="floor"), a % b

    g = jit(f)
    res = {}
    for dt in (np.float32, np.float64):
        b = T.tensor(np.array([0.1, 0.2, 0.4, 0.05, -0.1, 2.0], dtype=dt))
        for k in (1, -1):
            a = T.tensor(np.array([2.0, 3.0, 4.0, 1.0, -7.0, 9.0], dtype=dt) * k)
            res[f"{dt.__name__}_{k}"] = list(g(a, b))
    return res


def case_integer_division_with_negative_operands(T, jit):
    """// and % round down, trunc and fmod round to zero, and large int64 values stay exact."""

    def f(a, b):
        return a // b, a % b, T.div(a, b, rounding_mode="trunc"), T.fmod(a, b), a // 4, a % -4, (a // 2 * 2) % 4

    g = jit(f)
    b = T.tensor([3, 3, -3, -3, 5, -5, 7])
    return {
        "out1": list(g(T.tensor([11, -11, 11, -11, 0, -10, 2**60 + 1]), b)),
        "out2": list(g(T.tensor([-1, 1, -1, 1, -15, 4, -(2**55) - 3]), b)),
    }


def case_int64_arange_arithmetic_is_not_narrowed(T, jit):
    """Values derived from arange are computed in 64 bits even though the loop index is small."""

    def f(x):
        i = T.arange(11)
        return i * 1_900_000_001 + x, (i * 2**40 + x) // 2**38, (i - 5) // 3, (i - 5) % 3

    g = jit(f)
    return {"out1": list(g(T.tensor([3]))), "out2": list(g(T.tensor([-(2**45)])))}


def case_bool_and_int_reductions_promote(T, jit):
    """sum and cumsum of bool or int32 give int64, also on constants; bool + bool stays bool."""

    def f(m, i):
        return (
            m.cumsum(0),
            m.sum(),
            T.full((4,), 3).bool().cumsum(0),
            i.sum(),
            i.cumsum(0),
            m + m,
            (m + m).long(),
            m.cumsum(0, dtype=T.float32),
            i.bool().int(),
        )

    g = jit(f)
    res = {}
    for k in range(2):
        outs = list(g(T.tensor(wave(6, k) > 0), T.tensor([2**30, 2**30, 2**30, 256, k, 0], dtype=T.int32)))
        res[f"out{k}"], res[f"is_int64_{k}"] = outs, [o.dtype == T.int64 for o in outs]
    return res


def case_narrowing_cast_round_trip_rounds(T, jit):
    """A cast to a narrower type and back keeps the rounding."""

    def f(x):
        wide = x.double() / 3
        return x.half().float(), x.half().float() == x, x.long().float(), wide.float().double() == wide

    g = jit(f)
    return {
        "out1": list(g(T.tensor([0.1, 0.75, 2049.0, -1.7, 3.0]))),
        "out2": list(g(T.tensor([1e5, -1e5, 1e-9, 6.0, 1.0004]))),
    }


def case_empty_tensors_in_cat_and_reductions(T, jit):
    """Zero-size operands vanish in cat and give the identity (or NaN for mean) in reductions."""

    def f(flat, e, x):
        return (
            T.cat([flat, x], dim=-2),
            T.cat([e, x], dim=1),
            e.sum(1),
            e.mean(1),
            e.prod(1),
            e.transpose(1, 2) @ e,
            (e > 0).all(),
            (e > 0).any(),
            x[:, 3:] + 1,
            e.softmax(-1),
        )

    g = jit(f)
    return {f"out{k}": list(g(T.zeros(0), T.zeros(2, 0, 4), T.tensor(wave((2, 3, 4), k)))) for k in range(2)}


def case_argmax_index_is_logical_not_physical(T, jit):
    """argmax and argmin count positions in the view's own order, not in memory order."""

    def f(x):
        y = x.permute(2, 0, 1) * 2
        return y.argmax(), y.contiguous().argmin(), y.max(1)[1], x.argmax()

    g = jit(f)
    res = {}
    for k in range(2):
        data = ((np.arange(60) * 37 + 11 + 8 * k) % 61).astype(np.float32)  # all distinct
        res[f"dense{k}"] = list(g(T.tensor(data.reshape(3, 4, 5))))
        res[f"strided{k}"] = list(g(T.tensor(data.reshape(5, 4, 3)).transpose(0, 2)))
    return res


def case_same_shape_different_offset_and_strides(T, jit):
    """Arguments of one shape are read, written and viewed at their own offset and strides."""

    def f(x):
        x[0] += 1
        return x[:, 1], (x * 2).sum(0)

    g = jit(f)
    base = T.tensor(wave((8, 6)))
    views = [
        base[:3, :3],
        base[:3, :3],
        base[4:7, 1:4],
        base[1:4, 3:].t(),
        base[1:7:2, ::2],
        base.view(-1)[5:14].view(3, 3),
    ]
    outs = [g(v) for v in views]
    base.mul_(-1)  # the returned columns must follow
    return {"cols": [c for c, _ in outs], "sums": [s for _, s in outs], "base": base}


def case_long_float32_sum_does_not_drift(T, jit):
    """Two million similar float32 terms sum to nearly full precision, over all and along a dim."""

    def f(x):
        return x.mean(), x.sum(), x.view(-1, 2).mean(0)

    g = jit(f)
    return {f"out{k}": list(g(T.full((2**21 + 6,), v))) for k, v in enumerate((0.1, 0.7))}


def case_variance_of_data_far_from_zero(T, jit):
    """var and std survive a mean thousands of times larger than the spread."""

    def f(x):
        return x.var(), x.std(1), x.var(1, unbiased=False)

    g = jit(f)
    return {f"out{k}": list(g(T.tensor(wave((3, 101), k) + np.float32(c)))) for k, c in enumerate((1500, -3000))}


def case_prod_gradient_with_zero_factors(T, jit):
    """The gradient of prod is the product of the other factors, with none, one or two zeros."""

    def f(w):
        w.prod(1).sum().backward()

    g = jit(f)
    a = T.tensor([[1.5, -2.0, 4.0], [3.0, 0.5, -1.0], [2.0, 2.0, 5.0]], requires_grad=True)
    b = T.tensor([[1.5, -2.0, 4.0], [3.0, 0.0, -1.0], [0.0, 7.0, 0.0]], requires_grad=True)
    g(a)
    g(b)
    return {"no_zeros": a.grad, "zeros": b.grad}


def case_duplicate_indices_accumulate_old_values(T, jit):
    """Accumulating writes and gather gradients count each repeat, using values read beforehand."""

    def f(x, w, idx):
        x.index_put_((idx,), x[idx], accumulate=True)
        x.index_add_(0, idx, x[idx] * 0.5)
        x.scatter_add_(0, idx[:, None].expand(-1, 3), x[idx] * -0.25)
        (w[idx] * x[idx] + T.nn.functional.embedding(idx, w)).sum().backward()

    g = jit(f)
    x, w = T.tensor(wave((4, 3))), T.tensor(wave((4, 3), 1), requires_grad=True)
    for idx in ([0, 1, 2, 3], [2, 2, 0, 2], [3, 3, 3, 3]):
        g(x, w, T.tensor(idx))
    return {"x": x, "grad": w.grad}
