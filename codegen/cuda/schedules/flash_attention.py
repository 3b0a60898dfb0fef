"""FlashAttention, forward and backward: the scores are made a square tile at a time, and never reach global memory.

See Dao et al., "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness" (2022), and for the
order of the forward loops and the single division at their end, Dao, "FlashAttention-2" (2023). `_Forward` and
`_Backward` sketch their loop nests. Every product goes from shared memory into registers, by `thread_tile.py`. Tiles
that a causal mask hides are skipped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gradkiln.codegen.cuda.context import Grid, KernelContext
from gradkiln.codegen.cuda.emitter import Reg
from gradkiln.codegen.cuda.point import apply
from gradkiln.codegen.cuda.schedules.attention_head import Head, SharedRows
from gradkiln.codegen.cuda.schedules.thread_tile import ThreadTile
from gradkiln.codegen.loops.kernel import Attention, Matrix

# The rows of the statistics.
_MAXIMA, _RECIPROCALS = 0, 1


def emit_attention(ctx: KernelContext, attention: Attention) -> Grid:
    """Write the body of a kernel of attention or of its gradient."""
    head = Head(ctx, attention)
    if attention.is_backward:
        _Backward(head).emit()
    else:
        _Forward(head).emit()
    return head.grid


class _Forward:
    """One block of the forward pass.

        for each head, and each tile of queries:             parallel: blocks
            copy Q to shared memory
            m = lowest float; l = 0                          for each query, in shared memory
            for each tile of keys:
                copy K and V to shared memory
                S = scale * Q K^T + bias, masked             in registers
                m_new = max(m, max of S over the keys)       the online softmax, with a thread for each query
                P = exp(S - m_new)                           in shared memory
                l = l * exp(m - m_new) + sum of P over the keys
                O = O * exp(m - m_new) + P V                 in registers
                m = m_new
            store O / l, and the statistics m and 1 / l

    m starts finite, so that a tile of masked scores gives exp(-inf) and not NaN.
    """

    def __init__(self, head: Head) -> None:
        self.head = head
        self.fn = head.fn
        self.dtype = head.attention.dtype
        self.first_query = head.part * head.tile_rows
        self.maxima = head.fn.shared(head.tile_rows, self.dtype)
        self.sums = head.fn.shared(head.tile_rows, self.dtype)
        # exp(m - m_new)
        self.corrections = head.fn.shared(head.tile_rows, self.dtype)

    @contextmanager
    def each_query(self) -> Iterator[Reg]:
        """Deal the rows of the tile out to the threads."""
        with self.fn.loop(self.fn.thread, self.head.tile_rows, self.head.threads) as row:
            yield row

    def emit(self) -> None:
        head, fn = self.head, self.fn
        with self.each_query() as row:
            self.maxima.store(row, fn.constant(float(np.finfo(self.dtype.numpy).min), self.dtype))
            self.sums.store(row, fn.constant(0, self.dtype))
        head.q_tile.copy_from(head.q, self.first_query)
        output = head.accumulators(head.attention.value_dim)
        with fn.loop(0, head.end_of_keys(self.first_query), head.tile_rows) as first_key:
            head.k_tile.copy_from(head.k, first_key)
            head.v_tile.copy_from(head.v, first_key)
            fn.barrier()
            self.online_softmax(first_key, output)
            output.add_product(head.p_tile.get, head.v_tile.get, head.tile_rows)
            fn.barrier()
        self.store(output)

    def online_softmax(self, first_key: Reg, output: ThreadTile) -> None:
        """Leave a tile's P in shared memory, bring m and l up to date, and correct the output so far."""
        head, fn = self.head, self.fn
        scores = [
            score._replace(value=score.is_visible.select(score.value, -math.inf))
            for score in head.scores(self.first_query, first_key)
        ]
        for score in scores:
            head.p_tile.put(score.row, score.column, score.value)
        fn.barrier()
        with self.each_query() as row:
            self.update_maximum(row)
        fn.barrier()
        for score in scores:
            head.p_tile.put(score.row, score.column, (score.value - self.maxima.load(score.row)).intrinsic("exp"))
        for row, _, total in output:
            total.set(total.get() * self.corrections.load(row))
        fn.barrier()
        with self.each_query() as row:
            self.update_sum(row)

    def update_maximum(self, row: Reg) -> None:
        old = self.maxima.load(row)
        maximum = self.fn.variable(old)
        with self.fn.loop(0, self.head.tile_rows) as column:
            maximum.set(apply("maximum", [maximum.get(), self.head.p_tile.get(row, column)], self.dtype))
        self.maxima.store(row, maximum.get())
        self.corrections.store(row, (old - maximum.get()).intrinsic("exp"))

    def update_sum(self, row: Reg) -> None:
        total = self.fn.variable(self.sums.load(row) * self.corrections.load(row))
        with self.fn.loop(0, self.head.tile_rows) as column:
            total.set(total.get() + self.head.p_tile.get(row, column))
        self.sums.store(row, total.get())

    def reciprocal(self, row: Reg) -> Reg:
        """Return 1 / l. A bias may hide every key from a query, whose output is then 0."""
        one = self.fn.constant(1, self.dtype)
        total = self.sums.load(row)
        reciprocal = one / total
        return total.eq(0).select(0, reciprocal) if self.head.attention.has_bias else reciprocal

    def store(self, output: ThreadTile) -> None:
        head, fn, first = self.head, self.fn, self.first_query
        result, statistics = head.attention.results
        for row, column, total in output:
            head.write(result, first + row, column, total.get() * self.reciprocal(row))
        with self.each_query() as row:
            head.write(statistics, fn.constant(_MAXIMA), first + row, self.maxima.load(row))
            head.write(statistics, fn.constant(_RECIPROCALS), first + row, self.reciprocal(row))


class _Backward:
    """One block of the backward pass. It *owns* a tile of queries or a tile of keys, and sums that tile's gradients.

        for each head, and each tile of queries or of keys:  parallel: blocks
            for each tile of the other kind:
                copy Q, dO, K and V to shared memory         the owned tile only once
                dP = dO V^T                                  in registers
                S = scale * Q K^T + bias                     in registers
                P = exp(S - m) / l, masked                   from the statistics; in shared memory
                dS = scale * P * (dP - delta)                in shared memory
                if it owns queries: dQ += dS K               in registers
                else: dK += dS^T Q; dV += P^T dO             in registers
            store them

    So every score is recomputed twice, which spares the atomics with which FlashAttention-2 adds to dQ.
    """

    def __init__(self, head: Head) -> None:
        self.head = head
        self.fn = head.fn
        self.d_output, self.statistics, self.delta = head.attention.operands[3:6]
        self.d_output_tile = SharedRows(head, head.attention.value_dim)
        self.d_scores_tile = SharedRows(head, head.tile_rows)
        self.owns_queries = head.part < head.query_tiles
        self.first_owned = self.owns_queries.select(head.part, head.part - head.query_tiles) * head.tile_rows

    def emit(self) -> None:
        head, fn, attention, owns_queries = self.head, self.fn, self.head.attention, self.owns_queries
        # Under a causal mask, a key is seen only by the queries from its own place on.
        start = owns_queries.select(0, self.first_owned) if attention.causal else 0
        d_q_or_k = head.accumulators(attention.head_dim)
        d_v = head.accumulators(attention.value_dim)
        end = owns_queries.select(fn.integer(head.end_of_keys(self.first_owned)), attention.queries)
        with fn.loop(start, end, head.tile_rows) as first_other:
            first_query = owns_queries.select(self.first_owned, first_other)
            first_key = owns_queries.select(first_other, self.first_owned)
            self.copy_tiles(first_query, first_key, is_first=first_other.eq(start))
            fn.barrier()
            self.softmax_vjp(first_query, first_key)
            fn.barrier()
            with fn.when(owns_queries):
                d_q_or_k.add_product(self.d_scores_tile.get, head.k_tile.get, head.tile_rows)
            with fn.when(~owns_queries):
                d_q_or_k.add_product(self.d_scores_tile.get_transposed, head.q_tile.get, head.tile_rows)
                d_v.add_product(head.p_tile.get_transposed, self.d_output_tile.get, head.tile_rows)
            fn.barrier()
        owns_keys = ~owns_queries
        d_q_result, d_k_result, d_v_result = attention.results
        with fn.when(owns_queries):
            self.store(d_q_result, d_q_or_k)
        with fn.when(owns_keys):
            self.store(d_k_result, d_q_or_k)
            self.store(d_v_result, d_v)

    def copy_tiles(self, first_query: Reg, first_key: Reg, is_first: Reg) -> None:
        head = self.head
        with self.fn.when(is_first | ~self.owns_queries):
            head.q_tile.copy_from(head.q, first_query)
            self.d_output_tile.copy_from(self.d_output, first_query)
        with self.fn.when(is_first | self.owns_queries):
            head.k_tile.copy_from(head.k, first_key)
            head.v_tile.copy_from(head.v, first_key)

    def softmax_vjp(self, first_query: Reg, first_key: Reg) -> None:
        """Leave a tile's P and dS in shared memory."""
        head, attention = self.head, self.head.attention
        d_weights = head.accumulators(head.tile_rows)
        d_weights.add_product(self.d_output_tile.get, head.v_tile.get_transposed, attention.value_dim)
        for score, (_, _, d_weight) in zip(head.scores(first_query, first_key), d_weights, strict=True):
            query = first_query + score.row
            maximum = head.read(self.statistics, _MAXIMA, query)
            reciprocal = head.read(self.statistics, _RECIPROCALS, query)
            weight = (score.value - maximum).intrinsic("exp") * reciprocal
            d_score = (d_weight.get() - head.read(self.delta, 0, query)) * weight * attention.scale
            head.p_tile.put(score.row, score.column, score.is_visible.select(weight, 0))
            self.d_scores_tile.put(score.row, score.column, score.is_visible.select(d_score, 0))

    def store(self, result: Matrix, gradient: ThreadTile) -> None:
        for row, column, total in gradient:
            self.head.write(result, self.first_owned + row, column, total.get())
