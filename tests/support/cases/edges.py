"""Vector tails, NaN in reductions, ties, 0-d tensors, wrap-around and pending forward passes."""

import math

import numpy as np

from cases.data import fixed, snap, wave


def case_the_last_lane_counts_at_every_length(T, jit):
    """The deciding element stands last, so a lost or an extra lane shows."""

    def f(rows):
        return [
            (x.sum(), x.amax(), (-x).amin(), x.argmax(), x.prod().sign(), (x < -1).all(), x.softmax(0)) for x in rows
        ]

    return jit(f)(
        [T.tensor(-1.5 + np.arange(n, dtype=np.float32) / 200) for n in (1, 3, 7, 9, 15, 17, 31, 33, 63, 65, 129)]
    )


def case_nan_wins_reductions_wherever_it_stands(T, jit):
    """A NaN in the first, a middle or the last lane spreads, and is where argmax points."""

    def f(x):
        return x.amax(1), x.amin(0), x.max(1), x.argmin(1), x.sum(1), x.cumsum(1), x.sort(stable=True), x.relu().max()

    data = wave((4, 37))
    data[0, 0] = data[1, 20] = data[1, 30] = data[2, 36] = math.nan
    return jit(f)(T.tensor(data))


def case_ties_share_or_pick_the_gradient(T, jit):
    """amax and maximum share the gradient; max along a dimension gives it to the first; clamp passes it at a bound."""

    def f(w):
        outputs = w.amax(1), w.max(), w.max(1).values, w.maximum(w.flip(1)), w.clamp(0, 2), w.relu(), w.abs()
        return [T.autograd.grad(output.sum(), w)[0] for output in outputs]

    return jit(f)(T.tensor([[2.0, 0.0, 2.0, 1.0], [0.0, 0.0, -1.0, 0.0]], requires_grad=True))


def case_zero_dimensional_tensors(T, jit):
    """A 0-d tensor reduces, indexes, is written and differentiates, and ranks below others in promotion."""

    def f(s, count, x):
        count += 1
        x[count] = s.detach() * 2
        (s.sum(0) * s.softmax(-1) * s.cumsum(0) + s.max(0).values + s[None][0]).backward()
        return s.argmax(), x * s, count * s, x[count], s.grad.clone()

    g, s, count, x = jit(f), T.tensor(1.5, dtype=T.float64, requires_grad=True), T.tensor(0), T.zeros(3)
    return [[snap(t) for t in g(s, count, x)] for _ in range(2)], x, count


def case_integers_wrap_around(T, jit):
    """Narrow integers overflow as two's complement, also in the middle of a fused chain."""

    def f(x):
        return (x + 100) // 2, x * x, -x, x.abs(), (x + 1 > x), x.sum(), (x * 3).double(), x.sum(dtype=x.dtype)

    g = jit(f)
    limits = [np.iinfo(name) for name in ("int8", "uint8", "int16", "int32", "int64")]
    return [g(T.tensor(np.array([info.max, info.min, info.max - 50, 1] * 5, info.dtype))) for info in limits]


def case_several_forward_passes_wait_for_backward(T, jit):
    """Each pending call keeps its own saved values, and they may be differentiated in any order."""
    m = fixed(T, T.nn.Sequential(T.nn.Linear(3, 4), T.nn.GELU(), T.nn.Linear(4, 1), T.nn.Sigmoid()))
    g = jit(m)
    losses, grads = [g(T.tensor(wave((2, 3), k))).square().sum() for k in range(5)], []
    for k in (2, 0, 4, 1, 3):
        losses[k].backward()
        grads.append(snap(m[0].weight.grad))
    return grads


def case_outputs_of_one_call_are_differentiated_one_by_one(T, jit):
    """Backward through one output frees only what that output needed."""
    a, b = (T.tensor(wave(3, k), requires_grad=True) for k in range(2))
    g = jit(lambda: (a.exp().sum(), b.tanh().sum()))
    for _ in range(2):
        first, second = g()
        second.backward()
        first.backward()
    return a.grad, b.grad


def case_two_optimizers_take_turns_in_one_step(T, jit):
    """A GAN's step: two backward passes, with one network frozen for the second."""
    maker, judge = fixed(T, T.nn.Linear(2, 3)), fixed(T, T.nn.Linear(3, 1))
    optimizers = T.optim.Adam(judge.parameters(), lr=0.1), T.optim.SGD(maker.parameters(), lr=0.1, momentum=0.5)

    def f(noise, real):
        fake = maker(noise)
        optimizers[0].zero_grad()
        (judge(fake.detach()).sigmoid() - judge(real).sigmoid()).mean().backward()
        optimizers[0].step()
        judge.requires_grad_(False)
        optimizers[1].zero_grad()
        judge(fake).mean().neg().backward()
        optimizers[1].step()
        judge.requires_grad_(True)

    g = jit(f)
    for k in range(4):
        g(T.tensor(wave((4, 2), k)), T.tensor(wave((4, 3), k + 5)))
    return [(p, p.grad, p.requires_grad) for p in (*maker.parameters(), *judge.parameters())]


def case_callbacks_run_when_backward_comes_later(T, jit):
    """Hooks, retained gradients and a ctx's own attributes belong to their call, however many are pending."""

    class Gate(T.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.mask, ctx.gain = x > 0, gain
            return x * ctx.mask

        @staticmethod
        def backward(ctx, up):
            return up * ctx.mask * ctx.gain, None

    def f(w, gain):
        h = w * 2
        h.retain_grad()
        scale = gain + 1
        h.register_hook(lambda grad: grad * scale)
        return h, Gate.apply(h, gain)

    g, ws = jit(f), [T.tensor(wave(4, k), requires_grad=True) for k in range(3)]
    pending = [g(w, T.tensor(k + 2.0)) for k, w in enumerate(ws)]
    for _, out in reversed(pending):
        out.sum().backward()
    return [w.grad for w in ws], [h.grad for h, _ in pending]


def case_shapes_change_in_place(T, jit):
    """Views made in place keep the tensor's identity, its memory and its history."""

    def f(x, h):
        x.t_().unsqueeze_(0)
        h.transpose_(0, 1).mul_(x.squeeze(0))
        return h.sum(0)

    g, res = jit(f), []
    for k in range(2):
        w, x = T.tensor(wave((2, 3), k), requires_grad=True), T.tensor(wave((2, 3), k + 2))
        h = w * 2
        (g(x, h).exp().sum() + h[0].sum()).backward()
        res.append([x, x.stride()[1:], h, w.grad, h.detach_().requires_grad])
    return res


def case_a_leaf_is_made_inside_the_call(T, jit):
    """A tensor that starts to require grad inside is a leaf outside too."""

    def f(x):
        own = T.ones(3, requires_grad=True)
        return own, (x.requires_grad_() * own).exp()

    g, res = jit(f), []
    for k in range(2):
        x = T.tensor(wave(3, k))
        own, y = g(x)
        res.append([own.is_leaf, x.requires_grad, *T.autograd.grad(y.sum(), (x, own))])
    return res


def case_inference_mode_records_nothing(T, jit):
    """Not even enable_grad switches history on, inside or around the call."""
    w = T.ones(2, requires_grad=True)

    def f():
        with T.enable_grad():
            return w * 2

    g = jit(f)
    with T.inference_mode():
        inside = g().requires_grad
    with T.no_grad():
        return inside, g().requires_grad, jit(T.inference_mode()(f))().requires_grad
