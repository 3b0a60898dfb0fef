"""Memory that is shared, and memory that must not be."""

import numpy as np

from cases.data import snap, wave


def case_inputs_alias_only_on_later_calls(T, jit):
    """A write to one argument shows in another exactly when, on this call, they share memory."""

    def f(a, b):
        before = b * 1.5
        a.add_(10)
        return before + a * b

    g = jit(f)
    outs, bases = [], []
    for lo in (5, 5, 1, 1, 3, 0, 5):  # disjoint, overlapping by different amounts, equal, disjoint
        x = T.tensor(wave(10))
        outs.append(g(x[:5], x[lo : lo + 5]))
        bases.append(x)
    y, p, q = (T.tensor(wave(5, k)) for k in (1, 2, 3))
    outs += [g(y, y), g(y, y), g(p, q)]
    return {"outs": outs, "bases": bases, "y": y, "p": p, "q": q}


def case_write_through_ops_that_return_their_input(T, jit):
    """Eval dropout, same-dtype to() and contiguous() of a dense tensor do not copy; other forms do."""

    def f(x):
        T.nn.functional.dropout(x, 0.3, training=False).add_(1)
        x.to(T.float32).mul_(2)
        x.contiguous().sub_(0.25)
        x.reshape(-1).mul_(3)
        x.t().contiguous().add_(100)  # these three write to copies
        x.t().reshape(-1).add_(100)
        x.to(T.float64).add_(100)
        return x.sum(0)

    g = jit(f)
    x = T.tensor(wave((2, 3)))
    return {"outs": [g(x), g(x), g(x)], "x": x}


def case_shift_in_place_through_a_clone(T, jit):
    """The clone that protects an overlapping slice assignment must still take effect."""

    def f(x):
        x[2:] = x[:-2].clone()
        x[:, :-1] = x[:, 1:].clone()
        x[:, 3:] += x[:, :-3].clone()
        return x.sum(1)

    g = jit(f)
    x = T.tensor(wave((9, 37)))
    out1, mid = g(x), snap(x)
    return {"out1": out1, "mid": mid, "out2": g(x), "x": x}


def case_update_from_rearranged_self(T, jit):
    """An in-place update from a flipped, rolled or transposed copy of the target reads old values."""

    def f(x, rows):
        x[rows] = x[rows] * 0.5
        x.sub_(x.flip(1) * 0.25)
        x.copy_(x.t() * 1.0)
        x.add_(x.roll(3, 0))

    g = jit(f)
    x = T.tensor(wave((19, 19)))
    g(x, T.tensor([4, 0, 17]))
    mid = snap(x)
    g(x, T.tensor([1, 18, 2]))
    return {"mid": mid, "x": x}


def case_equal_outputs_do_not_share_storage(T, jit):
    """Outputs share memory exactly when they do in eager, however equal their expressions are."""

    def f(x):
        a, b = x.exp(), x.exp()
        return a, b, T.zeros_like(x), T.zeros_like(x), a.view(2, 3), b

    g = jit(f)
    res = {}
    for k in range(3):
        outs = list(g(T.tensor(wave(6, k))))
        for i, o in enumerate(outs):
            o.add_(2.0**i)
        res[f"outs{k}"] = outs
    return res


def case_views_see_later_write_to_base(T, jit):
    """Views taken before a write to the base (or to a sibling view) show the new values."""

    def f(x):
        flat, col, diag, wide = x.view(-1), x[:, 2], x.diagonal(), x[2].expand(2, 3)
        x[2, 2] = 7.0
        col.mul_(-2)
        return flat * 1.5, col + 1, diag.sum(), wide + 1

    g = jit(f)
    x = T.tensor(wave((3, 3)))
    return {"out1": list(g(x)), "out2": list(g(x)), "x": x}


def case_mutated_nonleaf_argument_keeps_history(T, jit):
    """An argument changed in place inside the function carries that op in its autograd history."""

    def f(h):
        alias = h.detach()
        h.mul_(-3)
        h[0] = 0.5
        return alias

    g = jit(f)
    aliases, grads = [], []
    for k in range(3):
        w = T.tensor(wave(4, k), requires_grad=True)
        h = w * 0.5
        aliases.append(g(h))
        (h * h).sum().backward()
        grads.append(w.grad)
    return {"aliases": aliases, "grads": grads, "tracked": aliases[-1].requires_grad}


def case_setitem_splits_gradient_between_target_and_value(T, jit):
    """Overwritten positions pass their gradient to the assigned value, summed over its broadcast."""

    def f(w, v, c):
        h = w * 3
        h[1] = h[1].clone() * v
        h[:, 0] = v
        (h * c).sum().backward()
        return h.detach()

    g = jit(f)
    w = T.tensor(wave((3, 4)), requires_grad=True)
    v = T.tensor([0.75], requires_grad=True)
    outs = [g(w, v, T.tensor(wave((3, 4), k))) for k in (1, 2, 3)]
    return {"outs": outs, "w_grad": w.grad, "v_grad": v.grad}


def case_earlier_outputs_survive_later_calls(T, jit):
    """An output, or a view that is the only thing left of one, is never overwritten by a later call."""

    def f(x):
        y = x * x + 1
        return y, y.sum()

    g = jit(f)
    whole = [g(T.tensor(wave(8, k))) for k in range(4)]
    parts = [g(T.tensor(wave(8, k)))[0][2:5] for k in range(4, 8)]
    return {"ys": [y for y, _ in whole], "sums": [s for _, s in whole], "parts": parts}


def case_output_fed_back_as_input(T, jit):
    """A sliding window whose output is the next call's input never reads what it is writing."""

    def f(window, row):
        return T.cat([row, window[:-1]]), window[-1] * 2

    g = jit(f)
    window, dropped = T.tensor(wave((4, 33))), []
    for k in range(1, 7):
        window, last = g(window, T.tensor(wave((1, 33), k)))
        dropped.append(last)
    return {"window": window, "dropped": dropped}


def case_constants_are_fresh_on_every_call(T, jit):
    """Tensors built from constants start anew each call, whoever mutated the previous ones."""

    def f(x):
        acc = T.tensor([1.0, 2.0, 3.0])
        acc += x
        return acc, T.ones(3), T.arange(3), T.tensor([4.0, 5.0])

    g = jit(f)
    res = {}
    for k in range(4):
        outs = g(T.tensor(wave(3, k)))
        res[f"outs{k}"] = [snap(o) for o in outs]
        for o in outs:
            o.mul_(-7)
    return res


def case_backward_uses_state_from_before_its_update(T, jit):
    """Backward uses what forward computed from a state tensor, although that state changed since."""
    w = T.tensor(wave(5), requires_grad=True)
    state = T.tensor(wave(5, 1))

    def f(x):
        y = (w * (state + 2)).sin()
        state.add_(x)
        return y.sum()

    g = jit(f)
    grads = []
    for k in (2, 3, 4):
        g(T.tensor(wave(5, k))).backward()
        grads.append(w.grad)
        w.grad = None
    return {"grads": grads, "state": state}


def case_backward_through_one_unbind_piece(T, jit):
    """Pieces of unbind that the loss ignores contribute zeros to the gradient."""

    def f(w):
        loss = w.unbind(-2)[2].exp().sum()
        loss.backward()
        return loss.detach()

    g = jit(f)
    ws = [T.tensor(wave((2, 4, 3), k), requires_grad=True) for k in range(3)]
    return {"losses": [g(w) for w in ws], "grads": [w.grad for w in ws]}


def case_assigned_grad_is_read_back(T, jit):
    """A .grad assigned inside the function is what later reads see, inside and outside it."""

    def f(p, x):
        p.grad = x * 2
        p.grad = p.grad + p.grad.sum()
        return p.grad * 3

    g = jit(f)
    res = {}
    for name, tracked in (("plain", False), ("tracked", True)):
        p = T.tensor(wave(4), requires_grad=tracked)
        res[name] = [g(p, T.tensor(wave(4, k))) for k in (1, 2, 3)]
        res[name + "_grad"] = p.grad
    return res


def case_optimizer_resumes_after_step_without_grads(T, jit):
    """A step with grad None changes nothing, step count included, and later steps work again."""
    p = T.nn.Parameter(T.tensor(wave(4)))
    opt = T.optim.Adam([p], lr=0.1)

    def f():
        opt.step()

    g = jit(f)
    history = []
    for k, present in enumerate((True, True, True, False, False, True, True)):
        p.grad = T.tensor(wave(4, k + 1)) if present else None
        g()
        history.append(snap(p))
    return {"history": history}


def case_same_tensor_in_two_function_slots(T, jit):
    """A tensor passed twice to a custom Function receives the gradients of both slots."""

    class Blend(T.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            return a - 4 * b

        @staticmethod
        def backward(ctx, up):
            return up, -4 * up

    def f(a, b):
        Blend.apply(a, b).pow(2).sum().backward()

    g = jit(f)
    grads = []
    for k, same in enumerate((True, True, False, False, True)):
        a = T.tensor(wave(3, k), requires_grad=True)
        b = a if same else T.tensor(wave(3, k + 5), requires_grad=True)
        g(a, b)
        grads += [a.grad, b.grad]
    return {"grads": grads}


def case_zero_dim_argument_value_is_not_frozen(T, jit):
    """A 0-d tensor used in place of a scalar is read again on every call."""

    def f(x, s):
        return T.zeros(2, dtype=T.float64).fill_(s), x.masked_fill(x < 0, s), x.clamp(max=s)

    g = jit(f)
    x = T.tensor(wave(7).astype(np.float64))
    return {f"out{k}": list(g(x, T.tensor(s, dtype=T.float64))) for k, s in enumerate((0.5, -0.25, 3.0))}


def case_module_tensor_replaced_between_calls(T, jit):
    """After a module's tensor attribute is replaced, calls use the new one and spare the old one."""

    class Tally(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", T.zeros(3))
            self.gain = T.ones(3)

        def forward(self, x):
            self.total.add_(x * self.gain)
            return self.total * 2

    m = Tally()

    def f(x):
        return m(x)

    g = jit(f)
    outs = [g(T.tensor(wave(3, k))) for k in (0, 1)]
    old = m.total
    m.total = T.full((3,), 5.0)
    outs.append(g(T.tensor(wave(3, 2))))
    m.gain = T.full((3,), -2.0)
    outs += [g(T.tensor(wave(3, k))) for k in (3, 4)]
    return {"outs": outs, "old": old, "total": m.total}
