"""Optimizers, buffers, and Python state that changes between calls."""

import math

import numpy as np

from cases.data import fixed, snap, wave


def case_tied_weights_are_updated_once(T, jit):
    """A weight shared by embedding and head sums both gradients and takes one optimizer step."""
    m = T.nn.Sequential(T.nn.Embedding(5, 3), T.nn.Tanh(), T.nn.Linear(3, 5, bias=False))
    m[2].weight = m[0].weight
    fixed(T, m)
    opt = T.optim.SGD(m.parameters(), lr=0.2, momentum=0.5, weight_decay=0.1)

    def f(tokens):
        opt.zero_grad()
        loss = T.nn.functional.cross_entropy(m(tokens[:-1]), tokens[1:])
        loss.backward()
        opt.step()
        return loss.detach()

    g = jit(f)
    losses = [g(T.tensor(t)) for t in ([0, 1, 1, 4], [3, 3, 3, 2], [2, 0, 4, 0], [1, 2, 3, 4])]
    return {
        "losses": losses,
        "weight": snap(m[0].weight),
        "grad": m[2].weight.grad,
        "tied": m[0].weight is m[2].weight,
        "count": len(list(m.parameters())),
    }


def case_adamw_skips_unused_parameters(T, jit):
    """AdamW ignores a None grad, decays under a zero grad, and counts steps per parameter."""
    params = always, sometimes, zeroed, _never = [T.nn.Parameter(T.tensor(wave(3, k))) for k in range(4)]
    opt = T.optim.AdamW(params, lr=0.05, weight_decay=0.5)

    def f(x, both):
        opt.zero_grad()
        loss = (always * x).exp().sum() + (zeroed * 0).sum()
        if both:
            loss = loss + (sometimes * x).exp().sum()
        loss.backward()
        opt.step()

    g = jit(f)
    res = {}
    for k, both in enumerate((False, False, False, True, True, False, True)):
        g(T.tensor(wave(3, k) + 2), both)
        res[f"params{k}"] = [snap(p) for p in params]
        res[f"grads{k}"] = [snap(p.grad) for p in params]
    return res


def case_gradient_accumulation_over_calls(T, jit):
    """Compiled and eager micro-batches add into the same grads until a separate step clears them."""
    m = fixed(T, T.nn.Linear(3, 2))
    opt = T.optim.SGD(m.parameters(), lr=0.3)

    def micro(x):
        (m(x).tanh().pow(2).mean() / 4).backward()

    def update():
        opt.step()
        opt.zero_grad()

    g, step = jit(micro), jit(update)
    grads = []
    for k in range(12):
        (micro if k in (2, 8) else g)(T.tensor(wave((2, 3), k)))
        grads.append(snap(m.weight.grad))
        if k % 4 == 3:
            step()
    return {"grads": grads, "params": [snap(p) for p in m.parameters()], "cleared": m.bias.grad}


def case_clip_grad_norm_on_either_side_of_the_limit(T, jit):
    """One program clips large gradients, spares small ones, skips None and returns the prior norm."""
    params = a, b, _idle = [T.nn.Parameter(T.tensor(wave(3, k))) for k in range(3)]
    opt = T.optim.SGD(params, lr=0.1)

    def f(x):
        opt.zero_grad()
        ((a + b) * x).sum().backward()
        norm = T.nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        return norm

    g = jit(f)
    res = {}
    for k, scale in enumerate((0.1, 0.2, 50.0, 0.0, 3.0)):
        norm = g(T.tensor(wave(3, k) * np.float32(scale)))
        res[f"call{k}"] = [norm] + [snap(p.grad) for p in params]
    res["params"] = [snap(p) for p in params]
    return res


def case_batchnorm_running_stats(T, jit):
    """Every use of BatchNorm updates its statistics once, also when its output is thrown away."""
    bn = fixed(T, T.nn.BatchNorm2d(2, momentum=0.3))
    held = bn.running_mean

    def f(x):
        bn(x * 2 + 1)
        y = bn(x)
        (y * x).mean().backward()
        return y.detach()

    g = jit(f)
    res = {}
    for k in range(3):
        y = g(T.tensor(wave((3, 2, 2, 2), k) + k))
        res[f"call{k}"] = [y] + [snap(t) for t in (bn.running_mean, bn.running_var, bn.num_batches_tracked)]
    res["grads"], res["same"] = [bn.weight.grad, bn.bias.grad], bn.running_mean is held
    return res


def case_train_eval_switch_between_calls(T, jit):
    """The mode of each submodule is read on every call (dropout with p=1 is deterministic)."""
    m = fixed(T, T.nn.Sequential(T.nn.BatchNorm1d(3), T.nn.Dropout(1.0)))

    def f(x):
        h = m[0](x)
        return (h + m[1](h)).detach()

    g = jit(f)
    outs = []
    for k, mode in enumerate(("train", "train", "eval", "eval", "train", "mixed", "mixed", "eval")):
        m.train(mode != "eval")
        if mode == "mixed":
            m[0].eval()
        outs.append(g(T.tensor(wave((4, 3), k))))
    return {"outs": outs, "stats": [m[0].running_mean, m[0].running_var, m[0].num_batches_tracked]}


def case_learning_rate_changed_between_calls(T, jit):
    """Each step uses each group's current lr, whether set by hand or by a scheduler."""
    a, b, c = (T.nn.Parameter(T.tensor(wave(3, k))) for k in range(3))
    adam = T.optim.Adam([{"params": [a]}, {"params": [b], "lr": 0.02}], lr=0.1)
    sgd = T.optim.SGD([c], lr=0.2, momentum=0.9)
    schedule = T.optim.lr_scheduler.StepLR(sgd, step_size=2, gamma=0.5)

    def f(x):
        adam.zero_grad()
        sgd.zero_grad()
        ((a + b + c - x) ** 2).mean().backward()
        adam.step()
        sgd.step()

    g = jit(f)
    res = {}
    for k, lr in enumerate((0.1, 0.1, 0.1, 0.0, 0.3, 0.01)):
        adam.param_groups[0]["lr"] = lr
        g(T.tensor(wave(3, k) + 5))
        schedule.step()
        res[f"params{k}"] = [snap(p) for p in (a, b, c)]
    return res


def case_kv_cache_index_copy(T, jit):
    """Decoding writes the cache at a tensor position, attends to it at once, and sees a reset."""
    cache = T.zeros(2, 2, 6, 4)  # keys and values, heads, positions, features
    keys, values = cache[0], cache[1]
    pos = T.zeros(1, dtype=T.int64)

    def f(x):
        keys.index_copy_(1, pos, x * 0.5)
        values.index_copy_(1, pos, x + 1)
        scores = x @ keys.transpose(1, 2) / math.sqrt(4)
        scores = scores.masked_fill(T.arange(6) > pos, -math.inf)
        pos.add_(1)
        return scores.softmax(-1) @ values

    g = jit(f)
    outs = [g(T.tensor(wave((2, 1, 4), k))) for k in range(5)]
    filled = snap(cache)
    cache.zero_()
    pos.zero_()
    outs += [g(T.tensor(wave((2, 1, 4), k))) for k in (5, 6)]
    return {"outs": outs, "filled": filled, "cache": cache, "pos": pos}


def case_backward_outside_a_jitted_forward(T, jit):
    """Gradients flow through eager code, two chained compiled calls and back into eager code."""
    m = fixed(T, T.nn.Sequential(T.nn.Linear(3, 4), T.nn.Tanh(), T.nn.Linear(4, 3)))
    opt = T.optim.SGD(m.parameters(), lr=0.1)

    def f(x):
        return m(x)

    g = jit(f)
    losses, x_grads = [], []
    for k in range(3):
        x = T.tensor(wave((2, 3), k), requires_grad=True)
        loss = (g(g(x * 2)) - x).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(snap(loss))
        x_grads.append(x.grad)
    return {"losses": losses, "x_grads": x_grads, "params": [snap(p) for p in m.parameters()]}


def case_buffer_rebound_inside_the_call(T, jit):
    """Rebinding a buffer installs another tensor for the next call and does not write to the old one."""

    class Smooth(T.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("now", T.ones(3))
            self.register_buffer("before", T.zeros(3))

        def forward(self, x):
            self.before, self.now = self.now, 0.5 * self.now + 0.25 * self.before + x
            return self.now - self.before

    m = Smooth()

    def f(x):
        return m(x)

    g = jit(f)
    outs, held = [], []
    for k in range(4):
        held.append(m.now)
        outs.append(g(T.tensor(wave(3, k))))
    return {"outs": outs, "held": held, "saved": m.state_dict()["now"], "same": m.before is held[-1]}


def case_parameter_frozen_and_thawed_between_calls(T, jit):
    """requires_grad is read on every call: a frozen parameter gets no grad and does not move."""
    m = fixed(T, T.nn.Linear(3, 2))
    opt = T.optim.SGD(m.parameters(), lr=0.1, weight_decay=0.2)

    def f(x):
        opt.zero_grad()
        m(x).pow(2).mean().backward()
        opt.step()

    g = jit(f)
    res = {}
    for k, live in enumerate((True, True, True, False, False, True)):
        m.weight.requires_grad_(live)
        g(T.tensor(wave((4, 3), k)))
        res[f"call{k}"] = [snap(t) for t in (m.weight, m.bias, m.weight.grad)]
    return res


def case_weights_loaded_or_replaced_between_calls(T, jit):
    """load_state_dict, a new Parameter and a new submodule all take effect on the next call."""
    m = fixed(T, T.nn.Sequential(T.nn.Linear(3, 2), T.nn.Tanh()))

    def f(x):
        m.zero_grad()
        y = m(x)
        y.sum().backward()
        return y.detach()

    g = jit(f)
    x = T.tensor(wave((2, 3)))
    outs = [g(x), g(x), g(x)]
    m.load_state_dict({"0.weight": T.tensor(wave((2, 3), 1)), "0.bias": T.tensor(wave(2, 2))})
    outs.append(g(x))
    old = m[0].bias
    m[0].bias = T.nn.Parameter(T.tensor(wave(2, 3)))
    outs.append(g(x))
    m[1] = T.nn.Sigmoid()
    outs.append(g(x))
    return {"outs": outs, "old_grad": old.grad, "grads": [p.grad for p in m.parameters()]}


def case_captured_python_values_changed_between_calls(T, jit):
    """A closure variable, a dict entry and a module's float attribute are read on every call."""
    shift, config, act = T.zeros(6), {"scale": 2.0}, T.nn.LeakyReLU(0.1)
    power = 1

    def f(x):
        return act(x * config["scale"]) ** power + shift

    g = jit(f)
    x = T.tensor(wave(6, 1))
    res = {"start": [g(x), g(x)]}
    shift = T.ones(6)
    res["closure_tensor"] = g(x)
    power = 2
    res["closure_int"] = g(x)
    config["scale"] = -3.0
    res["dict_entry"] = g(x)
    act.negative_slope = 0.5
    res["module_attribute"] = g(x)
    return res
