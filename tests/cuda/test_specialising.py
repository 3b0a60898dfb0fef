"""A graph with symbols runs on a CUDA device, which compiles it for each tuple of sizes."""

import numpy as np
import pytest
from ir_text import graph_of

from gradkiln._backend.compiling import compile_graph
from gradkiln.ir.sizes import SizeError
from gradkiln.runtime.storage import CUDA, address_of

SHIFTED_SUMS = """
    symbol n(min=0, max=1099511627776, hint=4)
    symbol shift(min=0, max=9, hint=0)
    input %x: f32[n,3]
    %sums: f32[n,1] = sum(%x, axes=[1])
    %shift: f32[n,1] = full_symbolic(value=2*shift)
    %y: f32[n,1] = add(%sums, %shift)
    return %y
"""


def test_each_tuple_of_sizes_gets_its_program(device):
    graph = graph_of(SHIFTED_SUMS)
    run = compile_graph(graph, {graph.nodes[0].outputs[0]: CUDA})
    for n, shift in ((4, 0), (0, 1), (1, 5), (4, 2), (4, 0)):
        x = np.arange(3 * n, dtype=np.float32).reshape(n, 3)
        assert run([address_of(x)], (n, shift))[0].array.ravel().tolist() == (x.sum(1) + 2 * shift).tolist()
    with pytest.raises(SizeError, match="expected shift to be from 0 to 9, but it is 10"):
        run([0], (1, 10))
