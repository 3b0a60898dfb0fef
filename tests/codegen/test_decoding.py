"""GEMMs that decode B, against exact arithmetic on every target, between guard bytes and pages that fault.

Each target takes a share of the kernels. GRADKILN_TEST_SWEEP=all gives every target all of them.
"""

import itertools
import os
import random
from typing import NamedTuple

import numpy as np
import pytest
from fenced import DOT_TARGETS, Runner
from kernel_cases import GAP, Case, Length

from gradkiln.codegen.loops import kernel as loops
from gradkiln.ir.layout import dense
from gradkiln.ir.types import BF16, F16, F32, I8, U8, DType

# These kernels have no use for the dot product of bfloat16.
TARGETS = [name for name in DOT_TARGETS if not name.endswith("+bf16")]
IS_WHOLE = os.environ.get("GRADKILN_TEST_SWEEP") == "all"


class Form(NamedTuple):
    dtype: DType
    bits: int
    scales: DType | None = None
    zero: int | None = 0
    is_integer: bool = False


class Sizes(NamedTuple):
    columns: int
    in_panels: bool
    # Of K: the runs that lie apart in A, the groups of each, and the words of a group.
    runs: int
    groups: int
    words: int


CODES = [Form(I8, 8, BF16), Form(U8, 8, F32, None), Form(I8, 4, F16), Form(U8, 4, BF16, 8), Form(I8, 4, F32, None)]
FLOAT_FORMS = [Form(BF16, 16), Form(F16, 16), *CODES]
INTEGER_FORMS = [form._replace(is_integer=True) for form in CODES]
SIZES = [Sizes(96, True, 1, 35, 8), Sizes(83, False, 1, 3, 7), Sizes(48, True, 3, 2, 1), Sizes(17, False, 2, 35, 4)]


def extremes(rng, lowest, highest, shape):
    """Return integers of which half lie at the ends of their range."""
    return rng.integers(2 * lowest - highest - 1, 2 * highest - lowest + 2, shape).clip(lowest, highest)


def product(form, sizes, rows):
    """Every number is whole, and every partial sum fits float32."""
    n, m, terms = sizes.columns, rows.size, 32 // form.bits
    width = 48 if sizes.in_panels else n
    case, k = Case(rows, (m, n // width, width)), (sizes.runs, sizes.groups, sizes.words)
    rng, bits = case.rng, min(form.bits, 8)
    lowest = -(1 << bits - 1) * form.dtype.is_signed

    def of_columns(values, inner):
        """Place `[n, ..., inner]`, and return the access with the strides between."""
        shape = (n // width, width, *values.shape[1:])
        steps = dense((shape[0], *shape[2:-1], width, inner) if sizes.in_panels else shape).strides
        if sizes.in_panels:
            steps = (steps[0], inner, *steps[1:-2], 1)
        return loops.Table(loops.Access(case.operand(values.reshape(shape), steps), (0, *steps[:2])), steps[2:-1])

    def of_rows(values, steps):
        return loops.Table(loops.Access(case.operand(values, steps), (steps[0], 0, 0)), steps[1:])

    codes = numbers = extremes(rng, lowest, lowest + (1 << bits) - 1, (n, *k, terms))
    stored = codes[..., ::2] & 15 | (codes[..., 1::2] & 15) << 4 if form.bits == 4 else codes
    b = of_columns(stored.astype(form.dtype.numpy), stored.shape[-1])
    scales = zeros = None
    if form.scales:
        factors = rng.choice([-1, 1, 2], (n, *k[:2], 1))
        points = extremes(rng, lowest, lowest + (1 << bits) - 1, factors.shape) if form.zero is None else form.zero
        numbers = (codes - (points[..., None] if form.zero is None else points)) * factors[..., None]
        scales = of_columns(factors.astype(form.scales.numpy), 1)
        zeros = of_columns(points.astype(form.dtype.numpy), 1) if form.zero is None else None

    left = extremes(rng, -127, 127, (rows.number, *k, terms))
    run = sizes.groups * sizes.words * terms
    steps = (sizes.runs * (run + GAP), run + GAP, sizes.words * terms, terms, 1)
    a, a_tables = of_rows(left.astype(np.int8 if form.is_integer else np.float32), steps), ()
    if form.is_integer:
        factors, steps = rng.choice([-1, 1], left.shape[:3]), dense((1, *k[:2])).strides
        a_tables = of_rows(factors.astype(np.float32), steps), of_rows(left.sum((3, 4), np.int32), steps)
        left = left * factors[..., None, None]

    decoding = loops.Decoding(form.bits, form.zero or 0, scales, zeros, a_tables)
    value = case.add(loops.Gemm(F32, a.access, b.access, k, a.k_strides[:-1], b.k_strides, decoding=decoding))
    expected = np.einsum("mrgwt,nrgwt->mn", left, numbers).reshape(rows.number, n // width, width)
    return case.store(value, F32, expected, (n + GAP, width, 1))


def problems(name, points, folder):
    found = Runner(DOT_TARGETS[name], folder).problems([product(*point) for point in points])
    return [f"{point}: {problem}" for point, problem in zip(points, found, strict=True) if problem]


def share(forms, place):
    """Return forms with sizes, which differ from one target to the next."""
    if IS_WHOLE:
        return list(itertools.product(forms, SIZES))
    return [(form, SIZES[(number + place) % len(SIZES)]) for number, form in enumerate(forms)]


@pytest.mark.parametrize(("place", "name"), list(enumerate(TARGETS)), ids=TARGETS)
@pytest.mark.table
def test_products_are_exact_and_touch_nothing_else(place, name, tmp_path):
    kernels = share(FLOAT_FORMS + INTEGER_FORMS, place)
    points = [(*kernel, Length.fixed((2, 7)[(n // 4 + place) % 2])) for n, kernel in enumerate(kernels)][place % 2 :: 2]
    if IS_WHOLE:
        points = [(*kernel, Length.fixed(rows)) for kernel in kernels for rows in (1, 4, 29)]
    for kernel in kernels if IS_WHOLE else [kernels[place % len(FLOAT_FORMS)], kernels[-1 - place % len(CODES)]]:
        points += [(*kernel, Length.symbolic(rows)) for rows in (*range(10), 23, 400)]
    assert not problems(name, points, tmp_path)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.table
def test_every_tail_of_an_integer_product_is_exact(name, tmp_path):
    """Each shape takes the next form. Few rows decode in registers, and many decode a panel."""
    lanes = DOT_TARGETS[name].vector_bytes // 4
    shapes = [
        *((Sizes(columns, False, 1, 2, 2), rows) for columns in range(2, 4 * lanes + 2) for rows in (1, 6)),
        *((Sizes(48, True, 1, 2, 2), rows) for rows in range(1, 26)),
        *((Sizes(17, False, 1, 1, words), rows) for words in range(1, lanes + 2) for rows in (2, 5)),
        *((Sizes(17, False, 1, groups, 8), 5) for groups in (16, 17, 32, 33)),
    ]
    points = [(form, sizes, Length.fixed(rows)) for form, (sizes, rows) in zip(itertools.cycle(INTEGER_FORMS), shapes)]
    assert not problems(name, points if IS_WHOLE else random.Random(name).sample(points, 1), tmp_path)
