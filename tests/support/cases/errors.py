"""Calls that must raise. Each case also makes a legal call, so failing on everything cannot pass."""

from cases.data import raises, snap, wave


def case_error_inplace_on_leaf_that_requires_grad(T, jit):
    """Writing to a tracked leaf or its view raises and changes nothing, except under no_grad."""

    def whole(x):
        x.add_(1)

    def part(x):
        x[1:].mul_(2)

    def item(x):
        x[0] = 4.0

    res = {}
    for f in (whole, part, item):
        g = jit(f)
        plain, leaf = T.tensor(wave(3)), T.tensor(wave(3), requires_grad=True)
        raised = [raises(g, t) for t in (plain, plain, leaf, leaf)]
        untouched = snap(leaf)
        with T.no_grad():
            raised.append(raises(g, leaf))
        res[f.__name__ + "_raised"], res[f.__name__] = raised, [plain, untouched, snap(leaf)]
    return res


def case_error_grad_of_wrong_shape_or_dtype(T, jit):
    """.grad must match in shape and dtype, a backward seed in shape; a refusal keeps the old grad."""

    def assign(w, t):
        w.grad = t

    def seeded(w, t):
        (w * 2).backward(t)

    def unseeded(w):
        (w * 2).backward()

    g, h, u = jit(assign), jit(seeded), jit(unseeded)
    w = T.tensor(wave((2, 3)), requires_grad=True)
    good = [T.tensor(wave((2, 3), k)) for k in (1, 2, 3)]
    shapes = [T.ones(3, 2), T.ones(3), T.ones(6)]
    dtypes = [T.ones(2, 3, dtype=T.float64), T.ones(2, 3, dtype=T.int64)]
    res = {"assign": [raises(g, w, t) for t in good + shapes + dtypes], "kept": snap(w.grad)}
    res["seeded"] = [raises(h, w, t) for t in good[:2] + shapes]
    res["unseeded"] = [raises(u, t) for t in (T.ones(1, requires_grad=True), w, w)]
    res["grad"] = w.grad
    return res


def case_error_inplace_result_does_not_fit(T, jit):
    """An in-place op may broadcast its operand but may not grow its target or make an int a float."""

    def f(a, b):
        a.add_(b)

    g = jit(f)
    full, row, ints = T.tensor(wave((2, 3))), T.tensor(wave((1, 3), 1)), T.tensor([1, 2, 3])
    flat = T.tensor(wave(3, 2))
    pairs = [(full, row), (full, row), (row, full), (row, full), (flat, row), (ints, flat), (flat, ints), (full, row)]
    return {"raised": [raises(g, a, b) for a, b in pairs], "after": [full, row, flat, ints]}


def case_error_write_into_expanded_view(T, jit):
    """add_ and copy_ refuse a view that repeats memory, but accept one row of it or a copy."""

    def add(x):
        x.add_(1)

    def copy(x, rows):
        x.expand(rows, 3).copy_(T.arange(rows * 3.0).view(rows, 3))

    g, h = jit(add), jit(copy)
    base, other = T.tensor(wave((1, 3))), T.tensor(wave((1, 3), 1))
    wide = base.expand(4, 3)
    dense = wide.contiguous()
    return {
        "add": [raises(g, t) for t in (dense, dense, wide, wide, wide[2])],
        "copy": [raises(h, other, rows) for rows in (4, 4, 1, 1)],
        "after": [base, dense, other],
    }


def case_error_second_backward_without_retain_graph(T, jit):
    """A graph that saved tensors runs backward again only if retained, inside or outside the call."""

    def twice(w, retain):
        loss = (w * w).exp().sum()
        loss.backward(retain_graph=retain)
        loss.backward()

    def forward(w):
        return (w * w).exp().sum()

    g, h = jit(twice), jit(forward)
    res = {}
    for k, retain in enumerate((True, True, False, False, True)):
        a, b = (T.tensor(wave(3, k), requires_grad=True) for _ in range(2))
        inside = raises(g, a, retain)
        loss = h(b)
        loss.backward(retain_graph=retain)
        res[f"raised{k}"] = [inside, raises(loss.backward)]
        res[f"grads{k}"] = [a.grad if retain else None, b.grad]
    return res


def case_error_index_out_of_range(T, jit):
    """Index values are checked on every call; only [] wraps negatives; the next call still works."""

    def getitem(x, i):
        return x[i]

    def gather(x, i):
        return x.gather(0, i[:, None])

    def select(x, i):
        return x.index_select(0, i)

    def embed(x, i):
        return T.nn.functional.embedding(i, x)

    def put(x, i):
        y = x.clone()
        y[i] = 0.5
        return y

    def target(x, i):
        return T.nn.functional.cross_entropy(x.t(), i)

    x = T.tensor(wave((4, 2)))
    res = {}
    for f in (getitem, gather, select, embed, put, target):
        g = jit(f)
        res[f.__name__ + "_raised"] = [raises(g, x, T.tensor([1, i])) for i in (0, 3, 4, -1, -5, 10**6)]
        res[f.__name__] = g(x, T.tensor([3, 2]))
    return res
