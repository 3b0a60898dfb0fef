"""Runs compiled functions under every check at once.

Each graph is verified, printed and parsed back after each pass. Each call is repeated by the interpreter after each
pass, and natively between guard bytes. The real run has its plan proved at that call's sizes and offsets, and its arena
filled with NaN. Even the smallest kernels are shared among three threads.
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
from gradkiln.codegen.cpu import backend
from gradkiln.codegen.cpu.schedules import loop_nest, row_cache, stencil
from gradkiln.codegen.cpu.target import host_target
from gradkiln.codegen.loops import flattening, steps
from gradkiln.codegen.loops.sizes import lay_out_arena
from gradkiln.ir.arena import segment_lifetimes
from gradkiln.ir.interpreter import interpret
from gradkiln.ir.ops import attention
from gradkiln.ir.parser import parse_graph
from gradkiln.ir.printer import format_graph
from gradkiln.ir.sizes import symbols_of, value_at
from gradkiln.ir.specialisation import bindings_of
from gradkiln.ir.verifier import verify
from gradkiln.passes.fuse import grouping
from gradkiln.passes.pipeline import PASSES
from gradkiln.passes.simplify import folding, layouts, movement, split_k
from gradkiln.runtime import recycling
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.program import SCRATCH_BYTES
from gradkiln.runtime.size_program import Operation, value_of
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


class _WatchedProgram:
    """A loaded program that can tell where its temporaries lie at any sizes. `lay_out` chooses their places."""

    def __init__(self, graph, lay_out=lay_out_arena):
        def recorded(graph, sizes):
            self._flat = flattening.Flattened(graph, sizes)
            return self._flat

        self.graph = graph
        with mock.patch.object(steps, "Flattened", recorded), mock.patch.object(flattening, "lay_out_arena", lay_out):
            self.executable = Executable(backend.build_program(graph, host_target()))

    def layout(self, sizes):
        """Return the offset and the bytes of each temporary, and the bytes of the arena, by the native size program.

        That includes the temporaries of bodies, but not those in the segments, whose sizes come from data.
        """
        values, bindings = self.executable.values(sizes), bindings_of(self.graph, sizes)
        places = {
            buffer: (value_of(offset, values), value_at(buffer.nbytes, bindings))
            for scope in self._flat.scopes
            for buffer, (base, offset) in scope.places.items()
            if base == self._flat.arena and buffer.offset is not None
        }
        return places, value_of(self.executable.program.arena_bytes, values)


def _spread_out(graph, sizes):
    """Stand in for `lay_out_arena`: give each temporary a place of its own, between guards."""
    layouts = []
    for buffers in segment_lifetimes(graph):
        offsets, end = {}, GUARD
        for buffer in buffers:
            offsets[buffer] = end
            end = sizes.apply(Operation.ADD, end, sizes.aligned(sizes.size(buffer.nbytes + GUARD)))
        layouts.append((offsets, end))
    return layouts


def _output_shapes(graph, sizes):
    """A shape with a size from data is flat."""
    bindings, shapes = bindings_of(graph, sizes), [value.type.shape for value in graph.outputs]
    return [value_at(shape, bindings) if symbols_of(shape) <= bindings.keys() else (-1,) for shape in shapes]


class GuardedProgram(_WatchedProgram):
    """A planned graph whose inputs, results and temporaries all lie between guards."""

    def __init__(self, graph):
        super().__init__(parse_graph(format_graph(graph)), _spread_out)

    def __call__(self, arrays, sizes=()):
        """Change `arrays` as the graph does, and return its outputs."""
        blocks = []

        def allocate(nbytes):
            blocks.append(_fenced(nbytes))
            return blocks[-1][GUARD:], address_of(blocks[-1]) + GUARD

        places, arena_bytes = self.layout(sizes)
        guards = np.ones(arena_bytes, bool)
        for offset, nbytes in places.values():
            guards[offset : offset + nbytes] = False
        inputs = [allocate(array.nbytes) for array in arrays]
        for (copy, _), array in zip(inputs, arrays, strict=True):
            copy.view(array.dtype)[:] = array.ravel()
        scratch = np.full(SCRATCH_BYTES + arena_bytes, POISON, np.uint8)
        self.executable._idle.clear()
        with mock.patch.multiple(
            recycling, _allocate=allocate, aligned_bytes=lambda count: scratch, idle_arenas=[], idle_segments=[]
        ):
            results = self.executable.run([address for _, address in inputs], sizes)
        assert all((block[:GUARD] == POISON).all() for block in blocks), "a kernel wrote before a buffer"
        assert (scratch[SCRATCH_BYTES:][guards] == POISON).all(), "a kernel wrote outside a temporary"
        for (copy, _), array in zip(inputs, arrays, strict=True):
            array[...] = copy.view(array.dtype).reshape(array.shape)
        shapes = _output_shapes(self.graph, sizes)
        return [result.array.reshape(shape).copy() for result, shape in zip(results, shapes, strict=True)]


class PoisonedProgram(_WatchedProgram):
    """A planned graph as it really runs, with its plan proved at each call's sizes and its arena filled with NaN."""

    def __init__(self, graph):
        super().__init__(graph)
        self._proved = functools.cache(self._prove)

    def _prove(self, sizes):
        places, arena_bytes = self.layout(sizes)
        assert all(0 <= at <= at + nbytes <= arena_bytes and at % 64 == 0 for at, nbytes in places.values())
        check_plan(self.graph, places)
        return arena_bytes

    def __call__(self, addresses, sizes=()):
        arena_bytes = self._proved(tuple(sizes))
        recycling.idle_arenas.append(arena := recycling.take_arena(arena_bytes))
        arena.memory[: SCRATCH_BYTES + arena_bytes] = POISON
        for segment in recycling.idle_segments:
            ctypes.memset(segment.address, POISON, segment.nbytes)
        return self.executable.run(addresses, sizes)

    def on_arrays(self, arrays, sizes=()):
        """Change contiguous `arrays` as the graph does, and return its outputs, flat."""
        return [result.array for result in self(list(map(address_of, arrays)), sizes)]


def _copy_at(address, type):
    data = ctypes.string_at(address, type.nbytes) if type.nbytes else b""
    return np.frombuffer(data, type.dtype.numpy).reshape(type.shape).copy()


def _effects(run, inputs, sizes):
    arrays = [array.copy() for array in inputs]
    try:
        outputs = [output.ravel() for output in run(arrays, sizes)]
    except (IndexError, RuntimeError) as error:
        outputs = type(error)
    return {"outputs": outputs, "inputs": arrays}


def checked_build(graph):
    """Stand in for the CPU back end's `compile`."""
    stages = {"backward": graph}
    for name, run_pass in PASSES.items():
        stages[name] = graph = run_pass(graph)
    for stage in stages.values():
        verify(stage)
        assert format_graph(parse_graph(text := format_graph(stage))) == text
    runs = {name: functools.partial(interpret, stage) for name, stage in stages.items()}
    runs["guarded native code"] = GuardedProgram(graph)
    real = PoisonedProgram(graph)

    def run(addresses, sizes=(), on_host=()):
        real.executable.values(sizes)
        types = value_at(tuple(value.type for value in graph.inputs), bindings_of(graph, sizes))
        inputs = [_copy_at(address, type) for address, type in zip(addresses, types, strict=True)]
        effects = {name: _effects(function, inputs, sizes) for name, function in runs.items()}
        for name, effect in effects.items():
            assert_same(effect, effects["backward"], where=f"after {name}" + (f" at {sizes}" if sizes else ""))
        return real(addresses, sizes)

    return run


@contextlib.contextmanager
def hardened(as_if_large=False):
    """Check everything that is compiled meanwhile. `as_if_large` makes the choices that large tensors get."""
    threads, errors = gk.get_num_threads(), []

    def build(graph):
        try:
            return checked_build(graph)
        except Exception as error:
            # `compile` would hide it, by falling back on fixed sizes.
            errors.extend([error] if graph.all_symbols() else [])
            raise

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(HOST, "compile", build))
        stack.enter_context(mock.patch.object(backend, "_CYCLES_PER_PART", 1))
        if as_if_large:
            stack.enter_context(mock.patch.object(grouping, "_SMALL", 0))
            stack.enter_context(mock.patch.multiple(split_k, _LONG_REDUCTION=16, _LONG_CONTRACTION=16, _ENOUGH_ROWS=2))
            stack.enter_context(mock.patch.object(folding, "_FOLD_LIMIT", 0))
            stack.enter_context(mock.patch.object(movement, "_WORTH_A_BORDER", 0))
            stack.enter_context(mock.patch.multiple(layouts, _LARGE=2, _REPEATED=3))
            stack.enter_context(mock.patch.object(attention, "_FEWEST_QUERIES", 1))
            stack.enter_context(mock.patch.object(loop_nest, "_TASK_POINTS", 64))
            stack.enter_context(mock.patch.object(stencil, "_LARGE_POINTS", 1))
            stack.enter_context(mock.patch.object(row_cache, "_MAX_BYTES", 512))
        stack.callback(gk.set_num_threads, threads)
        gk.set_num_threads(3)
        yield
    if errors:
        raise errors[0]


def size_reports(compiled):
    """Return the symbols, the facts and the failure of each trace. `explain` would run the passes again for them."""
    return [plan.sizes for plan in sorted(compiled._cache.plans, key=lambda plan: plan.number)]


def _interpreting_build(graph):
    verify(graph)

    def run(addresses, sizes=(), on_host=()):
        types = value_at(tuple(value.type for value in graph.inputs), bindings_of(graph, sizes))
        inputs = [_copy_at(address, type) for address, type in zip(addresses, types, strict=True)]
        outputs = [output.copy().ravel() for output in interpret(graph, inputs, sizes)]
        for address, array in zip(addresses, inputs, strict=True):
            ctypes.memmove(address, address_of(array), array.nbytes)
        return [HOST.storage(output, value.type.dtype) for output, value in zip(outputs, graph.outputs, strict=True)]

    return run


def interpreted():
    """Interpret each graph that is traced meanwhile, which tests the tracing far more quickly than compiling does."""
    return mock.patch.object(HOST, "compile", _interpreting_build)
