"""`.grad`, hooks, custom Functions, and history through views and writes."""

import math

import numpy as np

from cases.data import fixed, snap, wave


def case_grad_is_none_or_a_plain_tensor(T, jit):
    """.grad is None until backward reaches the leaf, then an untracked Tensor, even when all zero."""

    def f(used, zeroed, idle, x):
        was_none = used.grad is None
        ((used * x).sum() + (zeroed * 0).sum()).backward()
        return was_none, idle.grad, used.grad * 2

    g = jit(f)
    used, zeroed, idle = (T.tensor(wave(3, k), requires_grad=True) for k in range(3))
    x = T.tensor(wave(3, 3).astype(np.float64))
    res = {f"out{k}": list(g(used, zeroed, idle, x)) for k in range(3)}
    res["grads"] = [used.grad, zeroed.grad, idle.grad, x.grad]
    res["facts"] = [
        isinstance(used.grad, T.Tensor),
        used.grad is used.grad,
        used.grad.requires_grad,
        used.grad.dtype == T.float32,
    ]
    return res


def case_grad_setter_aliases_the_assigned_tensor(T, jit):
    """Assigning .grad stores that very tensor, so writes through either name show in both."""

    def f(a, b, t):
        a.grad = t
        b.grad = a.grad
        t.mul_(2)
        b.grad.add_(1)
        return a.grad.sum()

    g = jit(f)
    a, b = (T.tensor(wave(4, k), requires_grad=True) for k in range(2))
    res = {}
    for k in range(3):
        t = T.tensor(wave(4, k + 2))
        out = g(a, b, t)
        t.sub_(5)
        res[f"call{k}"] = [out, t, a.grad, b.grad, a.grad is t, a.grad is b.grad]
    return res


def case_backward_accumulates_into_assigned_grad(T, jit):
    """backward adds in place to assigned grads, here views of one flat buffer."""
    a = T.tensor(wave((2, 2)), requires_grad=True)
    b = T.tensor(wave(2, 1), requires_grad=True)
    flat = T.tensor(wave(7, 2))
    a.grad = flat[:4].view(2, 2)

    def f(x):
        b.grad = flat[4:6]
        (x @ a + b).tanh().sum().backward()
        return flat.sum()

    g = jit(f)
    held = a.grad
    outs = [g(T.tensor(wave((3, 2), k))) for k in (3, 4, 5)]
    return {"outs": outs, "flat": flat, "grads": [a.grad, b.grad], "same": a.grad is held}


def case_grad_set_to_none_spares_the_old_tensor(T, jit):
    """Setting .grad to None, inside or outside, restarts accumulation and leaves old grads intact."""
    w = T.tensor(wave(4), requires_grad=True)

    def f(x):
        old = w.grad
        w.grad = None
        (w * w * x).sum().backward()
        return old

    g = jit(f)
    olds, kept = [], []
    for k in range(5):
        if k == 3:
            w.grad = None
        olds.append(g(T.tensor(wave(4, k + 1))))
        kept.append(w.grad)
    return {"olds": olds, "kept": kept, "same": olds[2] is kept[1]}


def case_zero_grad_sets_none(T, jit):
    """After the default zero_grad the grads are None and a further momentum step moves nothing."""
    m = fixed(T, T.nn.Linear(3, 2))
    opt = T.optim.SGD(m.parameters(), lr=0.1, momentum=0.9)

    def f(x):
        m(x).pow(2).mean().backward()
        opt.step()
        seen = m.bias.grad
        opt.zero_grad()
        opt.step()
        return seen

    g = jit(f)
    seen = [g(T.tensor(wave((4, 3), k))) for k in range(4)]
    return {"seen": seen, "params": [snap(p) for p in m.parameters()], "grads": [p.grad for p in m.parameters()]}


def case_zero_grad_in_place(T, jit):
    """zero_grad(set_to_none=False) clears the same tensors, inf included, and momentum still acts."""
    m = fixed(T, T.nn.Linear(3, 2))
    idle = T.nn.Parameter(T.ones(2))
    opt = T.optim.SGD([m.weight, m.bias, idle], lr=0.1, momentum=0.9)

    def f(x):
        opt.zero_grad(set_to_none=False)
        m(x).pow(2).mean().backward()
        opt.step()
        m.zero_grad(set_to_none=False)
        opt.step()

    g = jit(f)
    g(T.tensor(wave((4, 3))))
    held = m.bias.grad
    for k in (1, 2, 3):
        held.fill_(math.inf)
        g(T.tensor(wave((4, 3), k)))
    return {
        "params": [snap(p) for p in (m.weight, m.bias, idle)],
        "held": held,
        "grads": [m.weight.grad, m.bias.grad, idle.grad],
        "same": m.bias.grad is held,
    }


def case_retain_grad_on_intermediate(T, jit):
    """A retained intermediate has the summed gradient of all its uses, also after the call."""
    w = T.tensor(wave(4), requires_grad=True)

    def f(x):
        h = w * x
        h.retain_grad()
        (h.sin() + h * h).sum().backward(retain_graph=True)
        first = h.grad.clone()
        (h * 3).sum().backward()
        return h, first

    g = jit(f)
    outs = [g(T.tensor(wave(4, k))) for k in (1, 2, 3)]
    return {"first": [a for _, a in outs], "h_grads": [h.grad for h, _ in outs], "grad": w.grad}


def case_tensor_hooks_run_once_and_in_order(T, jit):
    """Hooks see the summed gradient once per backward, chain in order, and stop when removed."""
    w = T.tensor(wave(4), requires_grad=True)
    calls, last = T.zeros(()), T.zeros(4)

    def watch(grad):
        calls.add_(1)
        last.copy_(grad)

    handle = w.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
    w.register_hook(watch)

    def f(x):
        w.grad = None
        h = w * x
        h.register_hook(lambda grad: grad * -2)
        (h * h + w).sum().backward()
        return w.grad

    g = jit(f)
    grads, seen = [], []
    for k in range(5):
        if k == 3:
            handle.remove()
        grads.append(g(T.tensor(wave(4, k + 1))))
        seen.append(snap(last))
    return {"grads": grads, "seen": seen, "calls": calls}


def case_custom_function_with_one_output_unused(T, jit):
    """A custom backward is honoured and receives zeros of the right shape for the unused output."""

    class Pair(T.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x)
            ctx.gain = gain
            return x * x, x.sum(0)

        @staticmethod
        def backward(ctx, d_square, d_sum):
            (x,) = ctx.saved_tensors
            return ctx.gain * x * d_square + (d_sum + 1).sum(), None  # not the true derivative

    def f(w, which):
        out = Pair.apply(w, 5.0)[which]
        out.sum().backward()
        return out.detach()

    g = jit(f)
    ws = [T.tensor(wave((2, 3), k), requires_grad=True) for k in range(4)]
    return {"outs": [g(w, which) for w, which in zip(ws, (0, 0, 1, 1), strict=False)], "grads": [w.grad for w in ws]}


def case_autograd_grad_leaves_dot_grad_alone(T, jit):
    """autograd.grad serves leaves and intermediates, gives None if unused, and never touches .grad."""
    a, b, idle = (T.tensor(wave(3, k), requires_grad=True) for k in range(3))
    a.grad = T.full((3,), 9.0)

    def f(seed):
        h = a * b
        return T.autograd.grad(h.exp() + a, [a, b, h, idle], grad_outputs=seed, allow_unused=True)

    g = jit(f)
    res = {f"out{k}": list(g(T.tensor(wave(3, k)))) for k in (3, 4, 5)}
    res["grads"] = [a.grad, b.grad, idle.grad]
    return res


def case_double_backward_gradient_penalty(T, jit):
    """A gradient made with create_graph=True can itself be differentiated."""
    w = T.tensor(wave((3, 2)), requires_grad=True)

    def f(x):
        (dx,) = T.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        penalty = (dx.pow(2).sum(1) - 1).pow(2).mean()
        penalty.backward()
        return dx.detach()

    g = jit(f)
    xs = [T.tensor(wave((4, 3), k), requires_grad=True) for k in (1, 2, 3)]
    return {"dx": [g(x) for x in xs], "x_grads": [x.grad for x in xs], "w_grad": w.grad}


def case_detach_cuts_gradient_and_shares_memory(T, jit):
    """detach stops the gradient yet aliases its source, inside the function and once returned."""
    w = T.tensor(wave(5) * 2, requires_grad=True)

    def f(x):
        h = w * x
        rounded = h + (h.round() - h).detach()
        (rounded * w.detach()).sum().backward()
        w.detach().mul_(0.9)
        return w.detach()

    g = jit(f)
    outs = []
    for k in (1, 2, 3):
        outs.append(g(T.tensor(wave(5, k))))
        outs[-1].add_(0.125)
    return {"outs": outs, "w": snap(w), "grad": w.grad, "tracked": [outs[-1].requires_grad, w.requires_grad]}


def case_no_grad_inside_and_around_the_call(T, jit):
    """Equal expressions under different grad modes stay distinct, and the caller's mode counts."""
    w = T.tensor(wave(3), requires_grad=True)

    def f(x):
        with T.no_grad():
            frozen = w * x
            with T.enable_grad():
                forced = w * x
        return frozen, forced, (w * x) * frozen

    g = jit(f)
    res = {}
    for k, mode in enumerate((T.no_grad, T.no_grad, T.enable_grad, T.enable_grad, T.no_grad)):
        with mode():
            outs = g(T.tensor(wave(3, k + 1)))
        res[f"out{k}"] = [snap(o) for o in outs]
        res[f"tracked{k}"] = [o.requires_grad for o in outs]
        sum(o.sum() for o in outs).backward()
    res["grad"], res["enabled"] = w.grad, T.is_grad_enabled()
    return res


def case_data_attribute_updates_without_history(T, jit):
    """Writes through .data are untracked, and assigning .data between calls swaps the storage."""
    w = T.nn.Parameter(T.tensor(wave(4)))

    def f(x):
        loss = (w * w.data * x).sum()
        loss.backward()
        w.data.add_(w.grad.data, alpha=-0.1)
        w.grad.data.zero_()
        return loss.detach()

    g = jit(f)
    losses = [g(T.tensor(wave(4, k))) for k in (1, 2, 3)]
    old, new = w.data, T.tensor(wave(4, 7))
    w.data = new
    losses += [g(T.tensor(wave(4, k))) for k in (4, 5)]
    return {"losses": losses, "w": snap(w), "old": old, "new": new, "grad": w.grad, "leaf": w.is_leaf}


def case_inplace_on_nonleaf_with_gradients(T, jit):
    """In-place ops on intermediates differentiate correctly and can start tracking a plain tensor."""

    def f(a, b):
        h = a * 2
        early = h + 1
        h.mul_(b)
        h += a
        h.masked_fill_(b > 0.9, 0.0)
        h.relu_()
        acc = T.zeros(6)
        acc += h * early
        acc.div_(b + 3)
        acc.sum().backward()
        return acc.detach()

    g = jit(f)
    a = T.tensor(wave(6), requires_grad=True)
    bs = [T.tensor(wave(6, k), requires_grad=True) for k in (1, 2, 5)]
    return {"outs": [g(a, b) for b in bs], "a_grad": a.grad, "b_grads": [b.grad for b in bs]}


def case_inplace_through_view_chain_with_gradients(T, jit):
    """A write at the end of a chain of views reroutes the gradient of the base and of older views."""

    def f(w, v, c):
        base = w * 1.5
        older = base[1]
        base.view(4, 6).t()[1:5:2].unsqueeze(0)[..., 1:].mul_(v)
        base.permute(2, 0, 1)[0, :, 1].copy_(v[:2] * 4)
        base[0].narrow(1, 2, 2).zero_()
        ((base * c).sum() + older.pow(2).sum()).backward()
        return base.detach()

    g = jit(f)
    w = T.tensor(wave((2, 3, 4)), requires_grad=True)
    v = T.tensor(wave(3, 1), requires_grad=True)
    outs = [g(w, v, T.tensor(wave((2, 3, 4), k))) for k in (2, 3, 4)]
    return {"outs": outs, "w_grad": w.grad, "v_grad": v.grad}


def case_split_and_chunk_with_unused_pieces(T, jit):
    """Uneven pieces may be skipped or used twice, and chunk may return fewer than asked for."""

    def f(w):
        h = w.sin()
        _, mid, nothing, _ = h.split([1, 3, 0, 2], dim=1)
        chunks = h.chunk(4, dim=1)
        tail = h.split(2, dim=0)[-1]
        ((mid * mid).sum() + nothing.sum() + chunks[0].exp().sum() + tail[:, :5].sum()).backward()
        return len(chunks), tail.detach()

    g = jit(f)
    ws = [T.tensor(wave((3, 6), k), requires_grad=True) for k in range(3)]
    outs = [g(w) for w in ws]
    return {"counts": [n for n, _ in outs], "tails": [t for _, t in outs], "grads": [w.grad for w in ws]}


def case_unbind_outputs_chosen_after_the_call(T, jit):
    """Which returned piece the caller differentiates may change from one call to the next."""

    def f(w):
        return (w * w).unbind(1)

    g = jit(f)
    grads = []
    for k, picks in enumerate(([0], [0], [2], [1, 2, 2])):
        w = T.tensor(wave((2, 3), k), requires_grad=True)
        pieces = g(w)
        sum(pieces[i].sum() for i in picks).backward()
        grads.append(w.grad)
    return {"grads": grads}


def case_topk_and_sort_with_one_output_unused(T, jit):
    """Using only values routes gradients back by index; using only indices gives no gradient."""

    def f(a, b, c):
        loss = (a.topk(2, dim=1)[0] ** 2).sum() + (a.sort(dim=0, descending=True)[0][0] * 3).sum()
        order, low = b.sort(dim=1)[1], b.topk(2, dim=1, largest=False)[1]
        (loss + c.gather(1, order)[:, 0].sum() + c.gather(1, low).exp().sum()).backward()
        return order, low

    g = jit(f)
    res = {}
    for k in range(3):
        a, b, c = (T.tensor(wave((3, 5), k + j), requires_grad=True) for j in (0, 3, 6))
        res[f"out{k}"] = [*list(g(a, b, c)), a.grad, b.grad, c.grad]
    return res


def case_max_along_dim_with_one_output_unused(T, jit):
    """max(dim) and min(dim) differentiate through values only; indices are untracked int64."""

    def f(a, b):
        where = b.max(dim=1).indices
        (a.max(dim=1).values * (where + 1) + a.min(0, keepdim=True).values.sum()).sum().backward()
        return where

    g = jit(f)
    res = {}
    for k in range(3):
        a, b = (T.tensor(wave((3, 5), k + j), requires_grad=True) for j in (0, 3))
        where = g(a, b)
        res[f"out{k}"] = [where, where.requires_grad, where.dtype == T.int64, a.grad, b.grad]
    return res


def case_untracked_writes_change_the_value_and_keep_the_history(T, jit):
    """A write through detach() or under no_grad is invisible to backward."""

    def f(w):
        a, b = w * 1, w * 2
        a.detach().mul_(5)
        with T.no_grad():
            b.zero_()
        (a + b).sum().backward()
        return a.detach(), b.detach()

    g = jit(f)
    w = T.tensor(wave(3), requires_grad=True)
    return {"outs": [g(w), g(w)], "grad": w.grad}
