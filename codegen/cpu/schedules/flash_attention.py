"""FlashAttention, forward and backward: the scores are made a block at a time, and never leave the cache.

See Dao et al., "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness" (2022), and for the
order of the forward loops and the single division at their end, Dao, "FlashAttention-2" (2023). `_Forward` and
`_Backward` sketch their loop nests.

Products run on the GEMM microkernel. Softmax is vectorised along the queries, as `attention_head.py` explains.
Blocks that a causal mask hides are skipped, and so are the last keys if the bias hides them from a whole block of
queries. `_Decoding` serves a symbolic number of queries that turns out tiny.
While either pass takes exponentials, it prefetches the next head and the next block of keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gradkiln.codegen.cpu import maths
from gradkiln.codegen.cpu.context import KernelContext, Work, scaled
from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.pointer import Pointer, StridedMatrix
from gradkiln.codegen.cpu.schedules.attention_head import FEW_QUERIES, Block, Head, may_decode, query_block_size
from gradkiln.codegen.cpu.schedules.microkernel import FMAS_PER_CYCLE
from gradkiln.codegen.loops.kernel import Attention
from gradkiln.codegen.loops.tiling import ceil_div
from gradkiln.ir.sizes import Dim, possible
from gradkiln.ir.sizes.estimates import typical
from gradkiln.ir.types import BOOL

_SOFTMAX_CYCLES_PER_VECTOR = 16
# The backward pass has five products where the forward pass has two.
_BACKWARD_PRODUCTS_RATIO = 2.5
# The keys in a block, where each has a lane.
_DECODING_BLOCK_SIZE = 256


def emit_attention(ctx: KernelContext, attention: Attention) -> Work:
    """Write the body of a kernel of attention or of its gradient."""
    heads = ctx.kernel.domain.numel
    tasks_per_head = 1 if attention.is_backward else ceil_div(attention.queries, query_block_size(attention))
    block_axis = len(ctx.kernel.domain.sizes)
    with ctx.task_loop({**ctx.kernel.parallel_axes, block_axis: tasks_per_head}) as indices:
        task_in_head = indices.pop(block_axis)
        head = Head(ctx, attention, indices)
        if attention.is_backward:
            _Backward(head).emit()
        else:
            _emit_forward(head, head.query_block(_alternating(task_in_head, tasks_per_head) * head.query_block_size))

    product_cycles = typical(attention.head_dim + attention.value_dim) / FMAS_PER_CYCLE
    if attention.is_backward:
        product_cycles *= _BACKWARD_PRODUCTS_RATIO
    score_cycles = (product_cycles + _SOFTMAX_CYCLES_PER_VECTOR) / head.register_lanes
    return Work(heads * tasks_per_head, scaled(heads * attention.queries * attention.keys, score_cycles))


def _emit_forward(head: Head, block: Block) -> None:
    attention, fn = head.attention, head.fn
    softmax = _SoftmaxState(*(head.allocate(1).start for _ in _SoftmaxState._fields))
    is_usual = fn.constant(True, BOOL)
    if may_decode(attention):
        is_usual = fn.integer(attention.queries) > FEW_QUERIES
        with fn.when(~is_usual):
            _Decoding(head, block._replace(width=FEW_QUERIES), softmax).emit()
    with fn.when(is_usual):
        for queries in head.narrowed(block):
            _Forward(head, queries, softmax).emit()


def _alternating(number: Vec, count: Dim) -> Vec:
    """Take blocks as first, last, second, ..., so that a causal mask leaves each range of tasks equal work."""
    half, parity = divmod(number, 2)
    return parity.eq(1).select(count - 1 - half, half)


class _SoftmaxState(NamedTuple):
    """For each query of a block: m, l, and what its row of the output is to be multiplied by next."""

    maxima: Pointer
    sums: Pointer
    factors: Pointer


class _Forward:
    """One task of the forward pass.

        for each head, and each block of queries:            parallel: this is a task
            m = lowest float; l = 0                          for each query, in scratch memory
            for each block of keys:
                S = scale * Q K^T + bias, masked             in scratch memory
                m_new = max(m, max of S over the keys)       the online softmax
                P = exp(S - m_new)                           overwrites S
                l = l * exp(m - m_new) + sum of P over the keys
                O = O * exp(m - m_new) + P V                 in the result's own memory
                m = m_new
            O = O / l; statistics = m, 1 / l

    m starts finite, so that a block of masked scores gives exp(-inf) and not NaN.
    """

    def __init__(self, head: Head, queries: Block, softmax: _SoftmaxState) -> None:
        self.head = head
        self.queries = queries
        self.lanes = head.lanes(queries)
        output, self.statistics = head.results
        self.output = output.from_row(queries.first)
        self.maxima, self.sums, self.factors = softmax

    def emit(self) -> None:
        head, fn, dtype = self.head, self.head.fn, self.head.attention.dtype
        with fn.loop(0, self.queries.width, self.lanes) as query:
            (self.maxima + query).store(fn.constant(float(np.finfo(dtype.numpy).min), dtype, self.lanes))
            (self.sums + query).store(fn.constant(0, dtype, self.lanes))
        self.visit_keys()
        with fn.loop(0, self.queries.width, self.lanes) as query:
            self.finish_softmax(query)
        self.rescale_output()
        if possible(head.attention.keys == 0):
            with fn.when_at_most(head.attention.keys, 0):
                head.zero_rows(self.output, self.queries.length, head.attention.value_dim)

    def visit_keys(self) -> None:
        """Emit the loop over the blocks of keys."""
        with self.head.key_blocks(self.queries) as keys:
            with self.head.fn.loop(0, self.queries.width, self.lanes) as query:
                self.online_softmax(keys, query)
            self.add_values(self.head.scores.transposed(), keys)

    def add_values(self, weights: StridedMatrix, keys: Block) -> None:
        """Bring O up to date with a block's P."""
        head, is_later = self.head, keys.first > 0
        with head.fn.when(is_later):
            self.rescale_output()
        v, width = head.v.from_row(keys.first), head.attention.value_dim
        head.matmul(weights, v, self.output, m=self.queries, n=width, k=keys.length, accumulate=is_later)

    def online_softmax(self, keys: Block, query: Vec) -> None:
        """Turn a block's scores into P for one vector of queries, and bring their m, l and factor up to date."""
        head, fn, lanes = self.head, self.head.fn, self.lanes
        old_max = (self.maxima + query).load(lanes)
        # Holds the maximum in the first loop, and the sum in the second.
        running = fn.variable(old_max)
        with fn.loop(0, keys.length) as key:
            slot = head.scores.row(key) + query
            score = head.score(self.queries, keys, key, query)
            slot.store(score)
            running.set(running.get().at_least(score))
        slot = self.maxima + query
        new_max = running.get()
        slot.store(new_max)

        slot = self.factors + query
        correction = maths.exp_of_nonpositive(old_max - new_max)
        slot.store(correction)

        running.set(old_max.like(0))
        with fn.loop(0, keys.length) as key:
            # This loop has loads to spare.
            head.prefetch_ahead(self.queries, keys, key, query)
            slot = head.scores.row(key) + query
            power = maths.exp_of_nonpositive(slot.load(lanes) - new_max)
            slot.store(power)
            running.set(running.get() + power)
        (self.sums + query).store((self.sums + query).load(lanes).fma(correction, running.get()))

    def finish_softmax(self, query: Vec) -> None:
        """Make 1 / l the factor of one vector of queries, and store their statistics for the backward pass."""
        head, first, statistics = self.head, self.queries.first, self.statistics
        total = (self.sums + query).load(self.lanes)
        mask = head.query_mask(self.queries, query)
        one = total.like(1)
        # A bias may hide every key from a query, whose output is then 0.
        reciprocal = total.eq(0).select(0, one / total) if head.bias else one / total
        (self.factors + query).store(reciprocal)
        (statistics.start + (first + query)).store((self.maxima + query).load(self.lanes), mask)
        (statistics.start + (first + query + statistics.row_stride)).store(reciprocal, mask)

    def rescale_output(self) -> None:
        head = self.head
        with head.fn.loop(0, self.queries.length) as query:
            factor = (self.factors + query).load()
            for column, mask in head.row_vectors(head.attention.value_dim):
                pointer = self.output.row(query) + column
                pointer.store(pointer.load(head.register_lanes, mask) * factor, mask)


class _Decoding(_Forward):
    """The same task for a few queries, which would leave most lanes idle. Here a lane of the scores is a key."""

    def visit_keys(self) -> None:
        head = self.head
        scores = head.allocate(FEW_QUERIES, _DECODING_BLOCK_SIZE)
        end = head.end_of_visible_keys(self.queries)
        with head.fn.loop(0, end, _DECODING_BLOCK_SIZE) as first:
            keys = Block(first, (end - first).at_most(_DECODING_BLOCK_SIZE), _DECODING_BLOCK_SIZE, [])
            head.dot_products(head.q, head.k.from_row(first), scores, self.queries.length, keys.length)
            with head.fn.loop(0, self.queries.length) as query:
                self.softmax_of_row(scores.row(query), keys, query)
            self.add_values(scores, keys)

    def softmax_of_row(self, row: Pointer, keys: Block, query: Vec) -> None:
        """Turn one query's scores into P, and bring its m, l and factor up to date."""
        head, fn, lanes = self.head, self.head.fn, self.head.register_lanes
        old_max = (self.maxima + query).load()
        running = fn.variable(old_max.splat(lanes))
        with fn.loop(0, keys.length, lanes) as key:
            exists = fn.first_lanes(keys.length - key, lanes)
            score = (row + key).load(lanes) * head.attention.scale
            if bias := head.bias:
                start = bias.row(self.queries.first + query) + (keys.first + key) * bias.column_stride
                score += start.load_strided(bias.column_stride, lanes, exists)
            score = exists.select(score, -math.inf)
            (row + key).store(score)
            running.set(running.get().at_least(score))
        new_max = _across_lanes(running.get(), Vec.at_least)
        correction = maths.exp_of_nonpositive(old_max - new_max)
        (self.maxima + query).store(new_max)
        (self.factors + query).store(correction)

        running.set(old_max.like(0))
        with fn.loop(0, keys.length, lanes) as key:
            power = maths.exp_of_nonpositive((row + key).load(lanes) - new_max)
            (row + key).store(power)
            running.set(running.get() + power)
        (self.sums + query).store((self.sums + query).load().fma(correction, _across_lanes(running.get(), Vec.__add__)))


def _across_lanes(vector: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    while vector.lanes > 1:
        vector = combine(*vector.halves())
    return vector


class _Backward:
    """One task of the backward pass.

        for each head:                                       parallel: this is a task
            dK = 0; dV = 0
            for each block of queries:
                for each block of keys:
                    S = scale * Q K^T + bias, masked         recomputed, in scratch memory
                    dP = dO V^T                              in scratch memory
                    P = exp(S - m) / l                       from the statistics; overwrites S
                    dS = scale * P * (dP - delta)            overwrites dP
                    dV += P^T dO; dK += dS^T Q; dQ += dS K   in the results' own memory

    Every block of queries adds to dK and dV, so a head stays on one thread.
    """

    def __init__(self, head: Head) -> None:
        self.head = head
        self.d_output, self.statistics, self.delta = head.operands[3:6]
        self.d_q, self.d_k, self.d_v = head.results

    def emit(self) -> None:
        head, attention = self.head, self.head.attention
        head.zero_rows(self.d_k, attention.keys, attention.head_dim)
        head.zero_rows(self.d_v, attention.keys, attention.value_dim)
        if possible(attention.keys == 0):
            with head.fn.when_at_most(attention.keys, 0):
                head.zero_rows(self.d_q, attention.queries, attention.head_dim)
        d_scores = head.allocate(head.key_block_size)
        packed = head.allocate(attention.value_dim).start
        with head.fn.loop(0, attention.queries, head.query_block_size) as first:
            for queries in head.narrowed(head.query_block(first)):
                d_output_transposed = head.pack_transposed(self.d_output, queries, attention.value_dim, packed)
                with head.key_blocks(queries) as keys:
                    v = head.v.from_row(keys.first)
                    head.matmul(v, d_output_transposed, d_scores, m=keys, n=queries.width, k=attention.value_dim)
                    with head.fn.loop(0, queries.width, head.lanes(queries)) as query:
                        self.softmax_vjp(queries, keys, query, d_scores)
                    self.add_to_gradients(queries, keys, d_scores)

    def softmax_vjp(self, queries: Block, keys: Block, query: Vec, d_scores: StridedMatrix) -> None:
        """Turn S into P, and dP into dS, for one vector of queries."""
        head, lanes = self.head, self.head.lanes(queries)

        def for_these_queries(row: Pointer) -> Vec:
            return (row + (queries.first + query)).load(lanes, head.query_mask(queries, query))

        reciprocals = self.statistics.start + self.statistics.row_stride
        maximum = for_these_queries(self.statistics.start)
        reciprocal = for_these_queries(reciprocals)
        delta = for_these_queries(self.delta.start)
        with head.fn.loop(0, keys.length) as key:
            head.prefetch_ahead(queries, keys, key, query)
            shifted = head.score(queries, keys, key, query) - maximum
            weight = maths.apply("exp", [shifted], shifted.dtype) * reciprocal
            (head.scores.row(key) + query).store(weight)
            slot = d_scores.row(key) + query
            slot.store((slot.load(lanes) - delta) * head.attention.scale * weight)

    def add_to_gradients(self, queries: Block, keys: Block, d_scores: StridedMatrix) -> None:
        """Emit the last three products. Blocks are held transposed, so `head.scores` is P^T and `d_scores` is dS^T."""
        head, attention = self.head, self.head.attention
        always = head.fn.constant(True, BOOL)

        d_output, d_v = self.d_output.from_row(queries.first), self.d_v.from_row(keys.first)
        head.matmul(head.scores, d_output, d_v, m=keys, n=attention.value_dim, k=queries.length, accumulate=always)

        q, d_k = head.q.from_row(queries.first), self.d_k.from_row(keys.first)
        head.matmul(d_scores, q, d_k, m=keys, n=attention.head_dim, k=queries.length, accumulate=always)

        k, d_q = head.k.from_row(keys.first), self.d_q.from_row(queries.first)
        is_later = keys.first > 0
        head.matmul(d_scores.transposed(), k, d_q, m=queries, n=attention.head_dim, k=keys.length, accumulate=is_later)
