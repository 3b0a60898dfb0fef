"""Grouped-query attention copies no keys or values."""

import pytest
from ir_text import ops
from symbolic_graphs import built, check_passes

from gradkiln.ir.sizes import SizeSymbol, size_of

KEYS = size_of(SizeSymbol("n", 1, 1 << 20, 9))


@pytest.mark.parametrize(("queries", "keys"), [(1, 20), (size_of(SizeSymbol("m", 0, 1 << 20, 2)), KEYS)])
def test_heads_are_shared_where_they_lie(queries, keys):
    def attention(q, k, v, bias):
        k, v = (x.broadcast((2, 2, 3, keys, 8)).reshape((2, 6, keys, 8)) for x in (k, v))
        return q.apply("attention", k, v, bias.broadcast((2, 6, queries, keys)), scale=0.5, causal=False)

    shared = (2, 2, 1, keys, 8)
    graph = built(attention, (2, 6, queries, 8), shared, shared, (queries, keys))
    assert "copy" not in ops(check_passes(graph, [(1, 5), (19, 33)] if graph.symbols else [])["simplify"])
