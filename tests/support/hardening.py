"""Runs compiled functions under every check at once.

Each graph is verified, printed and parsed back after each pass, and its plan is proved. Each call is repeated by the
interpreter after each pass, and natively between guard bytes. The real run has its arena filled with NaN. Even the
smallest kernels are shared among three threads.
"""

import contextlib
import ctypes
import functools
import mmap
from unittest import mock

import numpy as np
from comparing import assert_same
from plan_checker import check_plan

import gradkiln as gk
from gradkiln._backend.devices import HOST
from gradkiln._backend.specialising import for_each_size
from gradkiln.codegen.cpu import backend
from gradkiln.codegen.cpu.schedules import loop_nest, row_cache
from gradkiln.codegen.cpu.target import host_target
from gradkiln.ir.graph import Role
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.ops import attention
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.verifier import verify
from gradkiln.passes.fuse import grouping
from gradkiln.passes.pipeline import PASSES
from gradkiln.passes.simplify import layouts, movement, rewriter, split_k
from gradkiln.runtime import executable
from gradkiln.runtime.program import SCRATCH_BYTES
from gradkiln.runtime.storage import address_of

GUARD = 256
# As floats, these bytes are NaN.
POISON = 0xFF


def _fenced(nbytes):
    """Return guard bytes and `nbytes` more, which end at a page that cannot be touched."""
    size = -(-(GUARD + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(memory) + size), mmap.PAGESIZE, 0) == 0
    memory[:size] = POISON
    return memory[size - nbytes - GUARD : size]


def _spread_out(graph):
    """Give each temporary a place of its own, between guards, and return a mask of the arena's guard bytes."""
    values = [value for node in graph.nodes for value in node.outputs]
    guards = [np.ones(GUARD, bool)]
    for buffer in dict.fromkeys(v.buffer for v in values if v.buffer and v.buffer.role is Role.TEMPORARY):
        buffer.offset = sum(map(len, guards))
        guards += [np.zeros(buffer.nbytes, bool), np.ones(GUARD + -buffer.nbytes % 64, bool)]
    return np.concatenate(guards)


class GuardedProgram:
    """A planned graph whose inputs, results and temporaries all lie between guards."""

    def __init__(self, graph):
        self.graph = parse_graph(format_graph(graph))
        self.guards = _spread_out(self.graph)
        self.executable = executable.Executable(backend.build_program(self.graph, host_target()))

    def __call__(self, arrays):
        """Change `arrays` as the graph does, and return its outputs."""
        blocks = []

        def allocate(type):
            blocks.append(_fenced(type.nbytes))
            return blocks[-1][GUARD:].view(type.dtype.numpy), address_of(blocks[-1]) + GUARD

        inputs = [allocate(value.type) for value in self.graph.inputs]
        for (copy, _), array in zip(inputs, arrays, strict=True):
            copy[:] = array.ravel()
        scratch = np.full(SCRATCH_BYTES + len(self.guards), POISON, np.uint8)
        self.executable._idle.clear()
        with mock.patch.multiple(executable, _allocate=allocate, aligned_bytes=lambda count: scratch, _idle_arenas=[]):
            results = self.executable.run([address for _, address in inputs])
        assert all((block[:GUARD] == POISON).all() for block in blocks), "a kernel wrote before a buffer"
        assert (scratch[SCRATCH_BYTES:][self.guards] == POISON).all(), "a kernel wrote outside a temporary"
        for (copy, _), array in zip(inputs, arrays, strict=True):
            array[...] = copy.reshape(array.shape)
        return [r.array.reshape(v.type.shape).copy() for r, v in zip(results, self.graph.outputs, strict=True)]


def _copy_at(address, type):
    data = ctypes.string_at(address, type.nbytes) if type.nbytes else b""
    return np.frombuffer(data, type.dtype.numpy).reshape(type.shape).copy()


def _effects(run, inputs):
    arrays = [array.copy() for array in inputs]
    try:
        outputs = [output.ravel() for output in run(arrays)]
    except (IndexError, RuntimeError) as error:
        outputs = type(error)
    return {"outputs": outputs, "inputs": arrays}


def checked_build(graph):
    """Stand in for the CPU back end's `compile`."""
    if graph.symbols:
        verify(graph)
        return for_each_size(graph, checked_build)
    stages = {"backward": graph}
    for name, run_pass in PASSES.items():
        stages[name] = graph = run_pass(graph)
    for stage in stages.values():
        verify(stage)
        assert format_graph(parse_graph(text := format_graph(stage))) == text
    check_plan(graph)
    runs = {name: functools.partial(interpret, stage) for name, stage in stages.items()}
    runs["guarded native code"] = GuardedProgram(graph)
    real = executable.Executable(backend.build_program(graph, host_target()))

    def run(addresses, sizes=(), on_host=()):
        inputs = [_copy_at(address, value.type) for address, value in zip(addresses, graph.inputs, strict=True)]
        effects = {name: _effects(function, inputs) for name, function in runs.items()}
        for name, effect in effects.items():
            assert_same(effect, effects["backward"], where=f"after {name}")
        executable._idle_arenas.append(arena := executable._take_arena(real.program.arena_bytes))
        arena.memory[: SCRATCH_BYTES + real.program.arena_bytes] = POISON
        return real.run(addresses)

    return run


@contextlib.contextmanager
def hardened(as_if_large=False):
    """Check everything that is compiled meanwhile. `as_if_large` makes the choices that large tensors get."""
    threads = gk.get_num_threads()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(HOST, "compile", checked_build))
        stack.enter_context(mock.patch.object(backend, "_CYCLES_PER_PART", 1e-3))
        if as_if_large:
            stack.enter_context(mock.patch.object(grouping, "_SMALL", 0))
            stack.enter_context(mock.patch.multiple(split_k, _LONG_REDUCTION=16, _LONG_CONTRACTION=16, _ENOUGH_ROWS=2))
            stack.enter_context(mock.patch.object(rewriter, "_FOLD_LIMIT", 0))
            stack.enter_context(mock.patch.object(movement, "_WORTH_A_BORDER", 0))
            stack.enter_context(mock.patch.multiple(layouts, _LARGE=2, _REPEATED=3))
            stack.enter_context(mock.patch.object(attention, "_FEWEST_QUERIES", 1))
            stack.enter_context(mock.patch.object(loop_nest, "_TASK_POINTS", 64))
            stack.enter_context(mock.patch.object(row_cache, "_MAX_BYTES", 512))
        stack.callback(gk.set_num_threads, threads)
        gk.set_num_threads(3)
        yield
