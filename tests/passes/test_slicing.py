"""Rows that nothing reads are not computed."""

import functools
import os
import random
from unittest import mock

import numpy as np
import pytest
from comparing import assert_same
from hardening import hardened
from plans import plan
from symbolic_graphs import built

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.ir.access import flops
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.layout import dense
from gradkiln.ir.types import I64
from gradkiln.ir.verifier import verify
from gradkiln.passes import simplify
from gradkiln.passes.simplify.slicing import without_unread_rows


class Head(nn.Module):
    """The end of a transformer's last layer, and what is read of it."""

    def __init__(self, read):
        super().__init__()
        self.norm, self.up, self.down, self.read = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32), read

    def forward(self, x):
        return self.read(x + self.down(F.gelu(self.up(self.norm(x)))))


def work(read, x):
    return sum(map(flops, plan(gk.compile(Head(read)), x).nodes))


# The size of the batch, what is read, and the share of the rows that this needs computed.
READS = {
    "the last row": (3, lambda y: -y[:, -1], 1 / 20),
    "one sample": (3, lambda y: y[2].t().sum(0), 1 / 3),
    "backwards, with gaps": (1, lambda y: -y.flip(1)[:, ::4, ::2], 1 / 4),
    "two readers": (1, lambda y: y[:, 2:4] @ y[:, 6].unsqueeze(-1), 1 / 4),
    "written into a tensor": (1, lambda y: gk.cat([y[:, 11], y[:, 1].exp()]), 1 / 10),
    "both ends": (1, lambda y: y[:, 0] * y[:, 1] * y[:, -1], 1),
    "across samples": (3, lambda y: -y.flatten(0, 1)[19:41], 1),
    "also whole": (3, lambda y: y[:, 0] + y.amax(), 1),
}


@pytest.mark.parametrize("name", READS)
@gk.no_grad()
def test_only_the_rows_that_are_read_are_computed(name):
    batch, read, share = READS[name]
    model, x = Head(read), gk.randn(batch, 20, 32)
    with hardened():
        assert_same(gk.compile(model)(x), model(x))
    assert work(read, x) / work(gk.neg, x) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("scheme", "activations"), [("bf16", None), ("int4", "int8"), ("int8", None)])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.table
@gk.no_grad()
def test_a_cut_goes_through_products_of_narrow_weights(scheme, activations, freeze):
    model, x = gk.quantize(nn.Linear(64, 96), scheme, activations=activations), gk.randn(2, 20, 64)
    model = gk.compile(model, freeze=freeze)
    with hardened():
        for rows in slice(19, 20), slice(3, 9):
            assert_same(gk.compile(lambda x: -model(x)[:, rows])(x), -model(x)[:, rows])  # noqa: B023


def test_a_gradient_that_reads_every_row_still_gets_them():
    model, x = Head(lambda y: y[:, 0].square().sum()), gk.randn(3, 20, 32)

    def gradients():
        return gk.autograd.grad(model(x), list(model.parameters()))

    with hardened():
        assert_same(gk.compile(gradients)(), gradients())


def _random_view(x, rng):
    axis, form = rng.randrange(len(x.shape)), rng.randrange(5)
    size = x.shape[axis]
    if form == 0:
        return x.permute(rng.sample(range(len(x.shape)), len(x.shape)))
    if form == 1:
        first = rng.choice([n for n in range(1, x.type.numel + 1) if x.type.numel % n == 0])
        return x.reshape(rng.choice([(first, x.type.numel // first), (1, x.type.numel // first, first)]))
    start, step = rng.randrange(size), rng.choice([1, 1, 2, 3, -1, -2])
    length = rng.randint(1, len(range(start, size if step > 0 else -1, step)))
    return x.view(dense(x.shape).sliced(axis, start, length, step))


def test_random_programs_keep_their_results():
    def program(x, rng):
        for _ in range(rng.randint(3, 8)):
            form, axis = rng.randrange(7), rng.randrange(len(x.shape))
            if form == 0:
                x = x @ x.transposed().narrow(len(x.shape) - 1, 0, rng.randint(1, x.shape[-2]))
            elif form == 1:
                x = x - x.reduce("max", [axis]).broadcast(x.shape)
            elif form == 2:
                x = x.narrow(axis, rng.randrange(x.shape[axis]), 1) * x.narrow(axis, rng.randrange(x.shape[axis]), 1)
            else:
                x = _random_view(x + 1, rng)
        return -x

    cut = 0
    for seed in range(int(os.environ.get("GRADKILN_TEST_EXAMPLES", "60"))):
        graph = built(functools.partial(program, rng=random.Random(seed)), (4, 12, 6), dtype=I64)
        with mock.patch.object(simplify, "without_unread_rows", lambda graph: graph):
            whole = simplify.simplify(graph)
        verify(sliced := without_unread_rows(whole))
        x = np.random.default_rng(seed).integers(-9, 9, (4, 12, 6))
        np.testing.assert_array_equal(*(interpret(g, [x])[0].ravel() for g in (sliced, graph)), err_msg=str(seed))
        cut += sliced is not whole
    assert cut > seed // 3
