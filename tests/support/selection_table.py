"""Programs whose sizes come from data. Each takes a library `T`, two matrices, a mask of their rows and its count."""

import numpy as np

ROWS, COLUMNS = 6, 4
MASKS = ["000000", "000100", "011010", "111111", "100001"]


def arguments(T, mask, requires_grad=False):
    rng = np.random.default_rng(len(mask) + mask.count("1"))
    x, y = (T.tensor(rng.integers(-4, 5, (len(mask), COLUMNS)) / 2).requires_grad_(requires_grad) for _ in "xy")
    return x, y, T.tensor(np.array([digit == "1" for digit in mask], bool)), T.tensor(mask.count("1"))


def assigned(key, value):
    def program(T, x, y, m, t):
        z = x.clone()
        z[key(x, m, t)] = value(x, y, m, t)
        return z

    return program


def added_in_place(T, x, y, m, t):
    z = x.clone()
    z[m] += y[m]
    z[~m] *= 2
    return z


def hardest(T, x, y, m, t):
    losses = (x[m] - y[m]).flatten() + T.arange(4 * t) / 64
    return losses.topk(int(len(losses) * 0.7)).values


def checkpointed(T, x, y, m, t):
    return T.utils.checkpoint.checkpoint(lambda z: z[m].sin().exp(), x, use_reentrant=False) * y[m]


def classes(x):
    return (x[:, 0].detach().abs() * 2).long() % COLUMNS


PROGRAMS = {
    # Masks.
    "rows": lambda T, x, y, m, t: x[m],
    "mean": lambda T, x, y, m, t: (x * y).sum(1)[m].mean(),
    "elements": lambda T, x, y, m, t: x[(y > 0) & m[:, None]],
    "columns": lambda T, x, y, m, t: x.T[:, m],
    "mask and index": lambda T, x, y, m, t: (x[m, 1], x[m, classes(y)[m]], x[None, m, 1:]),
    "0-d index and mask": lambda T, x, y, m, t: x.T.reshape(2, 2, -1)[t % 2, :, m],
    "two masks": lambda T, x, y, m, t: x[m, y[0] > 1],
    "0-d mask": lambda T, x, y, m, t: x[m[0]],
    "mask of a selection": lambda T, x, y, m, t: x[m][y[m] > 0],
    "same mask": lambda T, x, y, m, t: x[m] + y[m],
    "equal masks": lambda T, x, y, m, t: T.stack([x[~m], y[~m]]),
    "masked_select": lambda T, x, y, m, t: x.masked_select(m[:, None]),
    "masked_scatter": lambda T, x, y, m, t: x.masked_scatter(m[:, None], y[m] * 2),
    "masked_scatter of too few": lambda T, x, y, m, t: x.masked_scatter(m[:, None], y[:2]),
    "assign": assigned(lambda x, m, t: m, lambda x, y, m, t: y[m] * 2),
    "assign a row": assigned(lambda x, m, t: m, lambda x, y, m, t: y[0]),
    "assign three rows": assigned(lambda x, m, t: m, lambda x, y, m, t: y[:3]),
    "assign by another mask": assigned(lambda x, m, t: ~m, lambda x, y, m, t: y[m]),
    "assign to a slice": assigned(lambda x, m, t: slice(t), lambda x, y, m, t: y[m]),
    "add in place": added_in_place,
    "index_put": lambda T, x, y, m, t: x.index_put((m,), y[m], accumulate=True),
    # Indices.
    "nonzero": lambda T, x, y, m, t: (m.nonzero(), (x * m[:, None]).view(-1, 2, 2).nonzero(), t.nonzero()),
    "where": lambda T, x, y, m, t: y[T.where((x > 0) & m[:, None])],
    "argwhere": lambda T, x, y, m, t: y[T.argwhere(m).squeeze(1)],
    "unique": lambda T, x, y, m, t: T.unique(x[m].detach(), return_inverse=True, return_counts=True),
    "unique rows": lambda T, x, y, m, t: (x[m, :2] > 0).unique(dim=0, return_inverse=True, return_counts=True),
    "unique columns": lambda T, x, y, m, t: (x[:2] > t - 3).long().unique(dim=1, return_counts=True),
    "unique_consecutive": lambda T, x, y, m, t: m.unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda T, x, y, m, t: (classes(x)[m].bincount(), T.bincount(classes(x), y[:, 0].detach(), 3)),
    "one_hot": lambda T, x, y, m, t: T.nn.functional.one_hot(classes(x)[m]),
    "negative bin": lambda T, x, y, m, t: (classes(x) + t - 2).bincount(),
    "repeat_interleave": lambda T, x, y, m, t: x.repeat_interleave(m * (classes(y) + 1), dim=0),
    "repeat by one count": lambda T, x, y, m, t: (x.repeat_interleave(t, dim=1), T.repeat_interleave(m * t)),
    "negative repeat": lambda T, x, y, m, t: x.repeat_interleave(t - 1),
    # Tensors as sizes.
    "arange": lambda T, x, y, m, t: (T.arange(t) * x[m, 0], T.arange(t, 9, 2), T.arange(t, -1, -2)),
    "arange of floats": lambda T, x, y, m, t: T.arange(0.5, t + 1.0, 0.25),
    "arange backwards": lambda T, x, y, m, t: T.arange(2, t),
    "zeros": lambda T, x, y, m, t: (T.zeros(t, 2), x.new_ones((2, t)), x[0].expand(t, -1), x.repeat(t, 1)),
    "negative size": lambda T, x, y, m, t: T.ones(t - 1),
    "slices": lambda T, x, y, m, t: (x[:t] * y[:t], x[t:], x[-t:], x[t - 2 : t + 1], x[1:t:2], x[:, : t - 3]),
    "narrow": lambda T, x, y, m, t: x.narrow(0, t, 2),
    "slice by a count": lambda T, x, y, m, t: (y[: len(x[m])], y[len(x[m]) - 2 :], x[m][1:3], x[m][-2:]),
    # What holds only for some counts.
    "broadcast to a fixed size": lambda T, x, y, m, t: x[m] * y[:3],
    "broadcast two counts": lambda T, x, y, m, t: (x[m] * y[~m]) + x[m],
    "broadcast a mask": lambda T, x, y, m, t: T.where(x[m] > 0, y[:2], 0),
    "outer": lambda T, x, y, m, t: x[m][:, None] - y[~m],
    "cat": lambda T, x, y, m, t: T.cat([x[m], y[~m], x[m]]),
    "cat across": lambda T, x, y, m, t: T.cat([x[m], y[~m]], 1),
    "product": lambda T, x, y, m, t: (x[m] @ y[~m].T, x[m].T @ y[m]),
    "product of two counts": lambda T, x, y, m, t: x[m].T @ y[~m],
    "first": lambda T, x, y, m, t: x[m][0],
    "third from the end": lambda T, x, y, m, t: x[m][-3],
    "max": lambda T, x, y, m, t: x[m].max(),
    "max along": lambda T, x, y, m, t: (x[m].amin(0), x[m].argmax(0)),
    "max across": lambda T, x, y, m, t: x[m].amax(1),
    "statistics": lambda T, x, y, m, t: (x[m].sum(0), x[m].prod(0), x[m].logsumexp(0), x[m].softmax(0), x[m].any()),
    "topk": lambda T, x, y, m, t: x[m].topk(2, 0).values.sum(),
    "reshape": lambda T, x, y, m, t: (x[m].view(-1, 2), x[m].T.reshape(-1), x[m].T.contiguous()),
    "reshape in threes": lambda T, x, y, m, t: x[m, 0].view(3, -1),
    "reshape to a fixed size": lambda T, x, y, m, t: x[m].view(2, 4),
    "views that take a proof by cases": lambda T, x, y, m, t: (
        x[m].diagonal(2),
        x[m].narrow(0, len(x[m]) // 2, (len(x[m]) + 1) // 3),
    ),
    "pairs": lambda T, x, y, m, t: x[m].view(-1, 8).sum(1),
    "split": lambda T, x, y, m, t: y.split([len(x[m]), len(x[~m])]),
    "cross_entropy": lambda T, x, y, m, t: T.nn.functional.cross_entropy(x[m], classes(y)[m]),
    "convolution": lambda T, x, y, m, t: T.nn.functional.conv1d(x[m].T, y[:3].T[None], stride=2),
    "checkpoint": checkpointed,
    # Sizes in Python.
    "count": lambda T, x, y, m, t: (len(x[m]), x[m].shape[0] * 2 + 1, x.sum() / max(x[m].numel(), 1)),
    "arithmetic on a count": lambda T, x, y, m, t: x * (len(x[m]) ** 0.5 + 1 / (len(y[m]) + 1)),
    "power of a count": lambda T, x, y, m, t: ((x + 3) / 4) ** (len(x[m]) - 1),
    "hardest": hardest,
}


def in_a_branch(T, x, y, m, t):
    return T.cond(m.any(), lambda: x[m].exp().amax(0) * y[m][0], lambda: (x * y)[~m].mean(0))


def around_a_branch(T, x, y, m, t):
    chosen = x[m]
    return T.cond(t > 1, lambda: y[m].sin() * chosen.max(), lambda: y[m].exp() + chosen)


def in_a_scan(T, x, y, m, t):
    def step(total, row):
        chosen = (row * total)[row > t / 2 - 2]
        return total + (chosen * chosen[chosen > 0].sum()).sin().sum() / 8, chosen.tanh().sum()

    return T.scan(step, y[0], x)


def scan_over_a_selection(T, x, y, m, t):
    return T.scan(lambda total, row: ((total * row).tanh() + row, total), y[0] + x[0], x[m])


def in_a_while_loop(T, x, y, m, t):
    def step(n, total):
        return n + 1, total + x.detach()[:n].sum() + T.arange(n).sum()

    return T.while_loop(lambda n, total: n < t, step, (t * 0, y.detach().sum()))


# PyTorch's own control flow does not run these.
WITH_CONTROL_FLOW = {
    program.__name__: program
    for program in (in_a_branch, around_a_branch, in_a_scan, scan_over_a_selection, in_a_while_loop)
}
