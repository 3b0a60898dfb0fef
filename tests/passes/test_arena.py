"""Temporaries that are stacked in any order never overlap, and the plan stays tight away from the hints."""

import itertools
import random

import pytest
from plan_checker import check_plan
from symbolic_graphs import symbolic_trace

import gradkiln as gk
from gradkiln import nn
from gradkiln.ir.arena import aligned, lifetimes, offsets_of, stack
from gradkiln.ir.graph import Buffer, Role
from gradkiln.ir.sizes import SizeSymbol
from gradkiln.ir.specialisation import bindings_of, specialise
from gradkiln.passes.pipeline import run_passes


@pytest.mark.parametrize("seed", range(20))
def test_each_buffer_starts_where_the_highest_earlier_rival_ends(seed):
    rng = random.Random(seed)
    spans = {}
    for _ in range(60):
        first = rng.randrange(30)
        spans[Buffer(Role.TEMPORARY, rng.choice([0, 1, 64, 1000]))] = first, first + rng.choice([0, 1, 3, 20])
    stacking, expected = stack(spans, spans), {}
    for buffer, (first, last) in spans.items():
        rivals = (b for b in expected if spans[b][0] <= last and first <= spans[b][1])
        expected[buffer] = max((expected[b] + aligned(b.nbytes) for b in rivals), default=0)
    assert offsets_of(stacking, lambda buffer: buffer.nbytes) == expected
    assert sum(map(len, stacking.values())) <= 3 * len(spans)


@pytest.mark.parametrize("hints", [(0, 0), (1, 1), (16, 200)])
def test_the_arena_of_a_training_step_is_tight_far_from_the_hints(hints):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(32, 96), nn.Tanh(), nn.Linear(96, 32))))

    def step(x):
        y = model(x)
        return gk.autograd.grad((y @ y.mT).tanh().sum(), list(model.parameters()))

    symbols = [SizeSymbol(name, 0, 1 << 40, hint) for name, hint in zip("bn", hints, strict=True)]
    planned = run_passes(symbolic_trace(step, lambda b, n: (gk.zeros(b, n, 32),), symbols))
    for sizes in itertools.product((0, 1, 500), (0, 1, 40, 3000)):
        graph = specialise(planned, bindings_of(planned, sizes))
        check_plan(graph)
        spans = lifetimes(graph).items()
        alive = max(sum(b.nbytes for b, (i, j) in spans if i <= now <= j) for now in range(len(graph.kernels())))
        assert alive <= graph.arena_bytes() <= 1.25 * alive + (1 << 17), sizes
