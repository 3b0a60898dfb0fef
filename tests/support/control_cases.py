"""Programs with branches and loops. Each case returns a function of a `[length, 2, 3]` tensor, and its state."""

from comparing import plain, tensors_in

import gradkiln as gk
from gradkiln import nn
from gradkiln.utils.checkpoint import checkpoint

CASES = {}
OPTIMIZERS = {
    "sgd": lambda p: gk.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.1),
    "adam": lambda p: gk.optim.Adam(p, lr=0.1, amsgrad=True),
    "adamw": lambda p: gk.optim.AdamW(p, lr=0.1),
    "rmsprop": lambda p: gk.optim.RMSprop(p, lr=0.01, momentum=0.5, centered=True),
    "adagrad": lambda p: gk.optim.Adagrad(p, lr=0.1),
    "adadelta": gk.optim.Adadelta,
}


def case(function):
    CASES[function.__name__] = function
    return function


def inputs():
    """Return arguments of several lengths, whose first elements have both signs."""
    generator = gk.Generator().manual_seed(1)
    xs = [gk.randn(length, 2, 3, generator=generator) for length in (4, 4, 3, 5, 1)]
    for x, sign in zip(xs, (-1, 1, 1, -1, 1), strict=True):
        x[0, 0, 0] = sign * x[0, 0, 0].abs()
    return xs


def positive(x):
    return x.flatten()[0] > 0


def weight(*shape):
    return (gk.randn(*shape) * 0.5).requires_grad_()


def run(make, wrap):
    """Return all that can be seen after each call. A result that requires grad is differentiated outside the call."""
    gk.manual_seed(0)
    function, state = make()
    function, seen = wrap(function), []
    for x in inputs():
        result = function(x)
        leaves = [t for t in tensors_in(result) if isinstance(t, gk.Tensor)]
        if losses := [t.float().sin().sum() for t in leaves if t.requires_grad]:
            sum(losses).backward()
        grads = [t.grad for t in state]
        seen.append(plain([result, state, grads, x, gk.get_rng_state()]))
    return seen


# Values.


@case
def containers():
    def f(x):
        def one(pair, named):
            return {"a": pair[0] + named["y"], "b": (None, 1, "same")}

        return gk.cond(
            positive(x), one, lambda pair, named: {"a": pair[1], "b": (None, 2, "same")}, ([x, -x], {"y": x})
        )

    return f, []


@case
def results_are_new_tensors():
    def f(x):
        a, b = gk.cond(positive(x), lambda: (x, x), lambda: (x.flip(0), x[:1].expand_as(x)))
        return a.add_(1), b, a.is_contiguous()

    return f, []


@case
def counting_loop():
    def f(x):
        return gk.while_loop(lambda i, y: y.abs().sum() < 100, lambda i, y: (i + 1, y * 2), (0, x))

    return f, []


@case
def loop_without_a_trip():
    return lambda x: gk.while_loop(lambda y: False, lambda y: y + 1, [x]), []


@case
def swapped_carry():
    return lambda x: gk.scan(lambda c, row: ((c[1], c[0] + row), c[0]), (x[0], x[0].T.T), x), []


@case
def scan_along_an_axis_in_reverse():
    def step(c, row):
        return c + row["a"], {"y": c * row["b"], "n": None, "s": c.sum()}

    return lambda x: gk.scan(step, x[..., 0], {"a": x, "b": x.cos()}, dim=-1, reverse=True), []


@case
def nested():
    def step(c, row):
        def shrink():
            return gk.while_loop(lambda y: y.abs().max() > 0.3, lambda y: (y / 2,), (c + row,))[0]

        y = gk.cond(row.sum() > 0, shrink, lambda: gk.scan(lambda s, r: (s + r, s * r), c[0], row)[1])
        return y, y + 2

    return lambda x: gk.scan(step, gk.zeros(2, 3), x), []


@case
def sizes_in_a_body():
    def f(x):
        return gk.scan(lambda c, row: (c + row.sum() / x.shape[0], gk.arange(x.shape[0]) * c), 0.0, x)

    return f, []


# Writes.


@case
def branches_write_state():
    a, b = gk.zeros(2, 3), gk.zeros(4, dtype=gk.int64)

    def f(x):
        before = a.clone()
        gk.cond(positive(x), lambda: (a.T[1].add_(x[0, :, 0]), None)[1], lambda: (b[1:3].add_(1), None)[1])
        return before, a + 1

    return f, [a, b]


@case
def a_clone_keeps_its_value():
    def f(x):
        a = x[0] * 2
        b = a.clone()
        return gk.scan(lambda c, row: (c, a.add_(row) + b), None, x)[1], a, b

    return f, []


@case
def carry_and_rows_are_copies():
    def f(x):
        init = x[0] + 1

        def step(c, row):
            x.mul_(2)
            return c.add_(row.neg_()), c

        return gk.scan(step, init, x), init

    return f, []


@case
def overlapping_state():
    whole = gk.arange(8.0)
    left, right = whole[:5], whole[3:]

    def step(c, row):
        c = c + left.sum()
        gk.cond(row.sum() > 0, lambda: right.add_(row[0, 0]).sum(), lambda: whole[4:6].sum())
        return c, left + 0

    return lambda x: gk.scan(step, 0.0, x), [whole]


@case
def the_condition_writes():
    calls = gk.zeros(())
    return lambda x: gk.while_loop(lambda i: (calls.add_(1), i.add_(1))[1] < 3, lambda i: i, (0,)), [calls]


@case
def random_numbers():
    def f(x):
        ys = gk.scan(lambda c, row: (c, gk.cond(row.sum() > 0, gk.rand_like, gk.zeros_like, (row,))), (), x)[1]
        return ys, gk.rand(2)

    return f, []


@case
def batch_norm_and_dropout():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3), nn.BatchNorm1d(3, eps=0.1))
    return lambda x: gk.scan(lambda c, row: (c, model(row)), (), x)[1], [*model.parameters(), *model.buffers()]


# Gradients. Each runs with `backward()` outside the call, and inside it.


def differentiable(make):
    def inside():
        function, state = make()

        def f(x):
            results = tensors_in(function(x))
            sum(t.float().cos().sum() for t in results if t.requires_grad).backward()
            return [t.detach() for t in results]

        return f, state

    CASES[f"{make.__name__}_with_backward"] = inside
    return case(make)


@differentiable
def branch_gradients():
    w, v, unused = weight(3, 3), weight(3), weight(3)

    def f(x):
        h = (x @ w).tanh()
        return gk.cond(positive(x), lambda h: ((h @ w).exp() * v, h), lambda h: (h.sigmoid() + v, x), (h,))

    return f, [w, v, unused]


@differentiable
def recurrence():
    w, u, b = weight(3, 3), weight(3, 3), weight(3)

    def step(h, row):
        h = (h @ w.T + row + b).tanh()
        return h, h

    return lambda x: gk.scan(step, gk.zeros(2, 3), x @ u), [w, u, b]


@differentiable
def lstm_cell_in_reverse():
    cell, h0 = nn.LSTMCell(3, 4), weight(2, 4)

    def f(x):
        return gk.scan(lambda c, row: (new := cell(row, c), new[0]), (h0, gk.zeros(2, 4)), x, reverse=True)[1]

    return f, [*cell.parameters(), h0]


@differentiable
def detach_and_no_grad():
    w, v, h0 = weight(3), weight(3), weight(2, 3)

    def step(h, row):
        with gk.no_grad():
            scale = (v * row).sin()
        return (h * w).detach() + row, (h * scale * w.exp()).cos()

    return lambda x: gk.scan(step, h0, x), [w, v, h0]


class _Clipped(gk.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit, calls):
        ctx.limit, ctx.sign, ctx.calls = limit, x.sign(), calls
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.add_(1)
        return (grad * ctx.saved_tensors[0] + ctx.sign).clamp(-ctx.limit, ctx.limit), None, None


@differentiable
def custom_functions_and_hooks():
    w, calls = weight(3), gk.zeros(())

    def step(h, row):
        h = _Clipped.apply(h * w + row, 0.5, calls).tanh()
        h.register_hook(lambda grad: grad * 0.5)
        return h, gk.cond(row.sum() > 0, lambda: _Clipped.apply(h, 0.1, calls), lambda: h * w)

    return lambda x: gk.scan(step, x[0], x), [w, calls]


@differentiable
def writes_with_history():
    w = weight(3)

    def f(x):
        memory = gk.ones(2, 3)
        top = memory[0]

        def step(c, row):
            y = (memory * row).sin()
            memory[1] += y[0] * w
            gk.cond(row.sum() > 0, lambda: top.mul_(w.cos()).sum(), lambda: memory[1].sum())
            return c, y

        return gk.scan(step, (), x)[1], top, memory

    return f, [w]


@differentiable
def nested_scans():
    w = weight(3)

    def outer(c, row):
        c, ys = gk.scan(lambda s, r: ((s * w + r).tanh(), s * r), c, row * w)
        return c, ys

    return lambda x: gk.scan(outer, gk.ones(3), x), [w]


@differentiable
def checkpoints_around_and_within():
    w = weight(3, 3)

    def step(h, row):
        h = checkpoint(lambda h: nn.functional.dropout((h @ w).tanh() + row, 0.2).sin(), h)
        return h, gk.cond(h.sum() > 0, lambda: checkpoint(lambda: (h @ w).exp()), lambda: h * h)

    return lambda x: checkpoint(lambda x: gk.scan(step, x[0], x.sin() @ w)[1].tanh(), x), [w]


@differentiable
def a_gradient_within_the_body():
    w = weight(3)

    def step(q, row):
        point = (q + row).requires_grad_()
        (force,) = gk.autograd.grad((point.cos() * w).sum(), point, create_graph=True)
        return q - 0.1 * force, force

    return lambda x: gk.scan(step, gk.zeros(2, 3), x), [w]


# Training.


def _skipping(optimizer_for):
    model = nn.Linear(3, 2)
    optimizer = optimizer_for(model.parameters())

    def f(x):
        optimizer.zero_grad()
        loss = (model(x).square() * x[0, 0, 0].sqrt()).mean()
        loss.backward()
        gk.cond(loss.isfinite(), lambda: optimizer.step(), lambda: None)
        return loss.detach()

    return f, [*model.parameters()]


for _name, _optimizer in OPTIMIZERS.items():
    CASES[f"skipping_{_name}"] = lambda optimizer=_optimizer: _skipping(optimizer)


def _trainer():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, gk.optim.Adam(model.parameters(), lr=0.1), [*model.parameters()]


@case
def accumulation():
    model, optimizer, state = _trainer()

    def micro_batch(total, row):
        loss = model(row).square().mean()
        loss.backward()
        return total + loss, None

    def f(x):
        optimizer.zero_grad()
        total, _ = gk.scan(micro_batch, 0.0, x)
        optimizer.step()
        return total.detach()

    return f, state


@case
def accumulation_over_calls():
    model, _, state = _trainer()
    return lambda x: gk.scan(lambda c, row: (c, model(row).sum().backward()), (), x), state


@case
def a_step_in_each_trip():
    model, optimizer, state = _trainer()

    def train(c, row):
        optimizer.zero_grad()
        loss = model(row).square().mean()
        loss.backward()
        gk.cond(row.sum() > 0, optimizer.step, lambda: None)
        return c, loss.detach()

    return lambda x: gk.scan(train, (), x)[1], state


@case
def backward_in_a_branch():
    model, optimizer, state = _trainer()

    def f(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        gk.cond(positive(x), lambda: loss.backward(), lambda: (loss * -2).backward())
        gk.cond(x.sum() > 0, lambda: (optimizer.step(), optimizer.zero_grad(set_to_none=False))[0], lambda: None)
        return loss.detach()

    return f, state


@case
def training_until_done():
    model, optimizer, state = _trainer()

    def f(x):
        def train(count):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            return count + 1

        steps = gk.while_loop(lambda count: count < 2 + positive(x), train, (0,))
        optimizer.zero_grad()
        return steps

    return f, state
