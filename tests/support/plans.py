"""The plans that calls compile to."""

from gradkiln._capture.entry import capture_call
from gradkiln.passes.pipeline import run_passes


def plan(function, *args):
    return run_passes(capture_call(function, args).graph)


def arena_bytes(graph):
    buffers = [v.buffer for node in graph.nodes for v in node.outputs if v.buffer and v.buffer.offset is not None]
    return max((buffer.offset + buffer.nbytes for buffer in buffers), default=0)
