"""Size programs give what Python's integers give, or fail: under gradkiln's C compiler, and under gcc."""

import ctypes
import itertools
import operator
import random
from dataclasses import replace

import msgspec
import pytest
from toolchains import gcc

from gradkiln.codegen.cpu.backend import build_program
from gradkiln.codegen.cpu.pool import pool_sources
from gradkiln.codegen.cpu.target import host_target
from gradkiln.codegen.loops.sizes import SizeBuilder
from gradkiln.ir.graph import Buffer, Graph, Role
from gradkiln.ir.requirements import RELATIONS, Requirement
from gradkiln.ir.sizes import SizeError, SizeSymbol, maximum, minimum, size_of, value_at
from gradkiln.ir.specialisation import bindings_of
from gradkiln.ir.types import U8, TensorType
from gradkiln.runtime.executable import Executable
from gradkiln.runtime.size_program import LARGEST, NO_SIZES, Instruction, Operation, SizeProgram, sizes_header, value_of
from gradkiln.runtime.targets import host_architecture

SYMBOLS = tuple(SizeSymbol(name, 0, 1 << 40, 4) for name in "abc")
A, B, C = map(size_of, SYMBOLS)
ARITHMETIC = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: lambda a, b: a // b if b > 0 else None,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
}
TESTS = {
    Operation.REQUIRE_AT_LEAST: operator.ge,
    Operation.REQUIRE_AT_MOST: operator.le,
    Operation.REQUIRE_OTHER: operator.ne,
}
POWERS = [sign * (2**power + near) for sign in (1, -1) for power in (1, 30, 31, 32, 61, 62) for near in (-1, 0, 1)]
EDGES = [0, 7, -7, *POWERS, 2**63 - 1, -(2**63)]


def loaded(sizes):
    return Executable(replace(build_program(Graph(), host_target()), sizes=sizes))


@pytest.fixture(scope="module")
def by_gcc(tmp_path_factory):
    """The evaluator as gcc builds it, in which an overflow traps."""
    folder = tmp_path_factory.mktemp("sizes")
    for name, text in pool_sources().items():
        (folder / name).write_text(text, encoding="utf-8")
    gcc(host_architecture(), "-O1", "-ftrapv", "-shared", "-fPIC", folder / "sizes.c", "-o", folder / "sizes.so")
    prototype = sizes_header().functions[name := "gradkiln_evaluate_sizes"]
    return prototype((name, ctypes.CDLL(folder / "sizes.so")))


def expected(operation, a, b):
    if operation in TESTS:
        return a if TESTS[operation](a, b) else None
    result = ARITHMETIC[operation](a, b)
    return None if result is None or max(map(abs, (a, b, result))) > LARGEST else result


@pytest.mark.parametrize("compiler", ["gradkiln", "gcc"])
@pytest.mark.parametrize("operation", [*ARITHMETIC, *TESTS], ids=lambda operation: operation.name)
def test_each_operation_is_exact_or_fails(operation, compiler, request):
    program = loaded(SizeProgram(("a", "b"), (Instruction(operation, ~0, ~1, 0),), ("failed on {}",)))
    if compiler == "gcc":
        program._sizes.evaluate = request.getfixturevalue("by_gcc")
    for a, b in itertools.product(EDGES, repeat=2):
        try:
            got = program.values((a, b))[2]
        except SizeError as error:
            assert str(error) == f"failed on {a}"
            got = None
        assert got == expected(operation, a, b), (a, b)


def random_size(rng, depth):
    if not depth:
        return rng.choice([A, B, C, rng.randint(-9, 9)])
    a, b = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth))
    if rng.random() < 0.3:
        return rng.choice([operator.floordiv, operator.mod])(a, rng.choice([2, 3, 16, A + 1, 2 * B + 3]))
    return rng.choice([operator.add, operator.sub, operator.mul, minimum, maximum])(a, b)


def test_random_sizes_have_the_values_that_python_gives():
    rng, builder = random.Random(0), SizeBuilder(Graph(symbols=SYMBOLS))
    dims = tuple(random_size(rng, 3) for _ in range(100))
    sizes = [builder.size(dim) for dim in dims]
    stored = msgspec.json.decode(msgspec.json.encode(builder.finish()), type=SizeProgram)
    program = loaded(stored)
    for point in itertools.product((0, 1, 17, 50), repeat=3):
        values = program.values(point)
        assert tuple(value_of(size, values) for size in sizes) == value_at(dims, dict(zip(SYMBOLS, point, strict=True)))


def test_nothing_is_computed_twice_and_numbers_take_no_instruction():
    builder = SizeBuilder(Graph(symbols=SYMBOLS))
    checks = len(builder.finish().instructions)
    assert builder.size(A * B + C) == builder.size(C + B * A) and builder.size(12) == 12
    builder.size(4 * A * B)
    assert len(builder.finish().instructions) == checks + 3
    assert build_program(Graph(), host_target()).sizes == NO_SIZES


def outcome(function, *arguments):
    try:
        function(*arguments)
    except SizeError as error:
        return str(error)


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("message", ["not so", "not so for {}"])
def test_the_native_code_and_the_interpreter_refuse_the_same_sizes_in_the_same_words(relation, message):
    graph = Graph(symbols=SYMBOLS[:2], requirements=(Requirement(A - 2, relation, B - 3, message),))
    program = Executable(build_program(graph, host_target()))
    for a, b in itertools.product((-1, 0, 1, 2, 2**40, 2**40 + 1), repeat=2):
        said = outcome(program.values, (a, b))
        assert said == outcome(bindings_of, graph, (a, b))
        assert (said is None) == (0 <= min(a, b) <= max(a, b) <= 2**40 and RELATIONS[relation](a - 2, b - 3))


def test_a_buffer_cannot_have_a_negative_size():
    builder = SizeBuilder(Graph(symbols=SYMBOLS))
    graph = Graph()
    graph.add_input(TensorType(U8, (A - B,))).buffer = Buffer(Role.INPUT, A - B)
    builder.check_buffers(graph)
    program = loaded(builder.finish())
    assert outcome(program.values, (2, 2, 0)) is None
    assert outcome(program.values, (1, 2, 0)) == "a tensor has a negative size, with a = 1, b = 2, c = 0"
