"""The compiler of the runtime's C means what gcc means, and refuses what it does not know."""

import ctypes
import random
import re
from pathlib import Path

import pytest
from toolchains import ARCHITECTURES, built_and_run, gcc

from gradkiln.codegen.cc.driver import compile_c
from gradkiln.codegen.cc.errors import CompileError
from gradkiln.codegen.cpu.target import emit_object, host_target, named_target
from gradkiln.runtime.loader import load_object
from gradkiln.runtime.targets import host_architecture

ROOT = Path(__file__).parents[2]
TYPES = "_Bool", "char", "unsigned char", "short", "unsigned short", "int", "unsigned", "long", "unsigned long long"
NUMBERS = 0, 1, 2, 7, 127, 128, 255, 256, 32767, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 0x123456789ABCDEF


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_as_gcc(source, architecture):
    target = named_target("x86-64-v2" if architecture == "x86_64" else architecture)
    Path("ours.o").write_bytes(emit_object(compile_c({"a.c": source}, architecture, {"main": "main"}), target))
    Path("a.c").write_text(source, encoding="utf-8")
    expected = built_and_run(architecture, "-w", "-fwrapv", "-fsigned-char", "a.c").splitlines()
    assert built_and_run(architecture, "ours.o").splitlines() == expected and len(expected) > 20


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_construct_means_what_it_does_to_gcc(architecture):
    assert_same_as_gcc((ROOT / "tests/support/c_subset.c").read_text(encoding="utf-8"), architecture)


def random_literal(rng):
    return rng.choice([str, hex, "0{:o}".format])(rng.choice(NUMBERS)) + rng.choice(["", "", "u", "l", "ULL"])


def random_operand(rng, symbol, operand):
    """Keep a right operand where the operator is defined."""
    if symbol in ("<<", ">>"):
        return f"({operand} & 31)"
    return f"(({operand} & 62) + 1)" if symbol in ("/", "%") else operand


def random_expression(rng, leaf, depth):
    if depth == 0:
        return leaf()
    a, b, c = (random_expression(rng, leaf, rng.randrange(depth)) for _ in range(3))
    symbol = rng.choice(
        ["+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!=", "&&", "||"]
    )
    binary = f"({a} {symbol} {random_operand(rng, symbol, b)})"
    unary, cast = f"({rng.choice('+-~!')}{a})", f"(({rng.choice(TYPES)}){a})"
    return rng.choices([binary, unary, cast, f"({a} ? {b} : {c})"], [6, 2, 2, 1])[0]


def random_program(rng):
    """Print the value and the size of expressions of constants, which are folded, and of variables of every type."""

    def variable():
        return f"v{rng.randrange(2 * len(TYPES))}"

    lines = [f"{type} v{n} = {rng.choice('+-')}{random_literal(rng)};" for n, type in enumerate(2 * TYPES)]
    for _ in range(150):
        symbol = rng.choice(["+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>"])
        for expression in (
            random_expression(rng, lambda: random_literal(rng), 3),
            random_expression(rng, variable, 3),
            f"({variable()} {symbol}= {random_operand(rng, symbol, random_expression(rng, variable, 1))})",
            rng.choice(["({}++)", "({}--)", "(++{})", "(--{})"]).format(variable()),
        ):
            lines.append(f'printf("%lld %zu\\n", (long long){expression}, sizeof {expression});')
        lines.append(f"{variable()} = {rng.choice('+-')}{random_literal(rng)};")
    return "\n".join(["int printf(const char *, ...);", "int main(void) {", *lines, "return 0; }"])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_random_arithmetic_gives_what_gcc_gives(architecture):
    assert_same_as_gcc(random_program(random.Random(architecture)), architecture)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("#if 1", "#if 1 is not supported"),
        ("#undef NULL", "#undef NULL is not supported"),
        ("#define F(x) x", "#define F(x) x is not supported"),
        ("#pragma pack(1)", "#pragma pack(1) is not supported"),
        ('#include "b.h"', "there is no file b.h"),
        ("static float x;", "the type float is not supported"),
        ("static volatile int x;", "volatile is not supported"),
        ("static int *_Atomic x;", "PtrDecl is not supported"),
        ("static _Alignas(64) int x;", "_Alignas only on members"),
        ("static _Thread_local int x;", "x must be static"),
        ("int x;", "x must be static"),
        ("union u { int a; };", "Union is not supported"),
        ("struct s { int a : 3; };", "bit-fields"),
        ("struct s { struct { int a; }; };", "a member must have a name"),
        ("enum { BIG = 0x80000000 };", "BIG does not fit an int"),
        ("static int x[2] = {1, 2, 3};", "too many initialisers"),
        ("static int x[2][2] = {1, 2};", "cannot be converted to int32_t[2]"),
        ("static int x[2] = {[1] = 1};", "a designator must name one member"),
        ("static int x = 1 / 0;", "divided by zero"),
        ("static int x = 1 << 32;", "cannot be shifted by 32"),
        ("static int x = 'ab';", "the literal 'ab' is not supported"),
        ("static int x = 1.5;", "the literal 1.5 is not supported"),
        ('static const void *x = L"a";', "is not supported"),
        ("struct s { int a; }; int f(struct s s);", "struct s cannot be used as a value"),
        ("int f();", "must say (void)"),
        ("int f(int); long f(int);", "declared differently"),
        ("void f(int n, ...) {}", "a variadic function cannot be defined"),
        ("void f(int n) { int x[n]; }", "expected a constant"),
        ("void f(int n) { static int x; }", "static is not supported within a function"),
        ("void f(int n) { struct s { int a; } x; }", "a type cannot be defined within a function"),
        ("void f(_Atomic(int) *p) { ++*p; }", "_Atomic int32_t cannot be used as a value"),
        ("void f(int n) { switch (n) {} }", "Switch is not supported"),
        ("void f(int n) { goto end; end:; }", "Goto is not supported"),
        ("void f(int n) { n++, n++; }", "ExprList is not supported"),
        ("void f(int n) { n = (int){1}; }", "CompoundLiteral is not supported"),
        ("void f(int n) { g(n); }", "g is not declared"),
        ("void f(int n) { f(n, n); }", "expected 1 arguments, but got 2"),
        ("void f(int *p) { long *q = p; }", "needs a cast"),
        ("void f(void *p) { p++; }", "void has no size"),
        ("int f(_Atomic int *p) { return *p; }", "_Atomic int32_t cannot be used as a value"),
        ("void f(_Atomic int *p) { *p = 1; }", "cannot be converted to _Atomic int32_t"),
        ("int f(int *p) { return atomic_load(p); }", "takes a pointer to an atomic"),
        ("int f(_Atomic int *p, int n) { return atomic_load_explicit(p, n); }", "must be one of the constants"),
        ("void f(_Atomic int *p) { atomic_load(p, 1); }", "does not take 2 arguments"),
        ("struct s { int a; }; static _Atomic struct s x;", "only integers can be _Atomic"),
        ('_Static_assert(1, "a");', "StaticAssert is not supported"),
        ("static int x = {1};", "cannot be initialised with braces"),
        ('static const char *x = "\\400";', "the escape \\400 is not supported"),
        ("void f(void) {} void f(void) {}", "f is defined twice"),
        ("struct s { int a; }; struct s { int a; };", "struct s is defined twice"),
        ("struct s { int a; }; void f(struct s *p) { p->b; }", "has no member b"),
        ("struct s { int a; }; void f(struct s *p) { *p = 1; }", "cannot be converted to struct s"),
        ("void f(void) { struct s; }", "Struct is not supported"),
        ("void f(int n) { *n; }", "expected a pointer"),
        ("void f(int n) { n.a; }", "expected a struct"),
        ("void f(int n) { 1 = n; }", "expected an lvalue"),
        ("void f(int *p) { p(); }", "expected a function"),
        ("void f(int *p) { p * 2; }", "expected an integer"),
        ("void f(int *p) { long n = p; }", "needs a cast"),
        ("int f(void) { return; }", "the function returns int32_t"),
        # The parser refuses these, in words that depend on its release.
        ("struct s { [[deprecated]] int a; };", ""),
        ("static int x __attribute__((aligned(8)));", ""),
        ("enum e : char { A };", ""),
        ("int f(void) { return 1 }", "before: }"),
    ],
)
def test_what_is_not_in_the_subset_is_refused_at_its_line(source, problem):
    with pytest.raises(CompileError, match=rf"^a\.c:4:.*{re.escape(problem)}"):
        compile_c({"a.c": f"#include <stddef.h>\n/* two\nlines */\n{source}\n"}, "x86_64", {})


@pytest.mark.parametrize(("source", "problem"), [("// a \\\nint x;", "backslash"), ("#ifdef A\n", "lacks an #endif")])
def test_a_file_that_would_be_misread_is_refused(source, problem):
    with pytest.raises(CompileError, match=problem):
        compile_c({"a.c": source}, "x86_64", {})


READER = """
struct item { char tag; const char *name; long (*apply)(long); const short *values; };
extern const struct item item;
long total(void) { return item.tag + item.name[2] + item.apply(item.values[1]); }
"""
ITEM = {"tag": 1, "name": b'"\0\x64', "apply": "labs", "values": [0, -20]}


def test_python_data_fills_a_struct_by_name():
    text = compile_c(
        {"a.c": READER}, host_architecture(), {"total": "sum"}, data={"item": dict(reversed(ITEM.items()))}
    )
    library = load_object(emit_object(text, host_target()), ["sum"])
    assert ctypes.CFUNCTYPE(ctypes.c_long)(library["sum"])() == 121


@pytest.mark.parametrize("change", [{"tag": 128}, {"tag": "a"}, {"values": "a"}, {"values": [2**15]}, {"other": 1}])
def test_python_data_that_does_not_fit_is_refused(change):
    with pytest.raises(CompileError, match="cannot hold"):
        compile_c({"a.c": READER}, "x86_64", {}, data={"item": ITEM | change})


def libc_assertions(text):
    """Yield C that compiles after the system's headers only if it agrees with them."""
    for name, value in re.findall(r"^#define (\w+) (.*)", text, re.MULTILINE):
        yield f'_Static_assert(__builtin_types_compatible_p(__typeof__({name}), __typeof__({value})), "{name}");'
        if name not in ("bool", "errno"):
            yield f'_Static_assert((long){name} == (long){value}, "{name}");'
    # C allows a prototype or a typedef to be repeated, if it is the same.
    yield from re.findall(r"^(?:typedef (?!struct)[\w ]+|(?!static)\w[^{}\n]*\));", text, re.MULTILINE)
    for tag, members, name in re.findall(r"struct (\w*) ?(\{.*\}) ?(\w*);", text):
        theirs, ours = name or f"struct {tag}", f"struct our_{tag}{name}"
        yield f'{ours} {members}; _Static_assert(sizeof({ours}) == sizeof({theirs}), "{theirs}");'
        for member in re.findall(r"\b(?!unused)(\w+)(?:\[\d+\])?;", members):
            yield f'_Static_assert(offsetof({ours}, {member}) == offsetof({theirs}, {member}), "{member}");'
            yield f'_Static_assert(sizeof(({ours} *)0)->{member} == sizeof(({theirs} *)0)->{member}, "{member}");'


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_stand_in_for_system_headers_agrees_with_them(architecture):
    text = (ROOT / "codegen/cc/libc.h").read_text(encoding="utf-8")
    processors = re.search(r"#ifdef __x86_64__(.*)#else(.*)#endif", text, re.DOTALL)
    text = text.replace(processors[0], processors[1] if architecture == "x86_64" else processors[2])
    includes = [f"#include <{name}>" for name in re.findall(r"<([\w/]+\.h)>", text)]
    assertions = list(libc_assertions(text))
    Path("check.c").write_text("\n".join(["#define _GNU_SOURCE", *includes, *assertions]))
    gcc(architecture, "-fsyntax-only", "-Werror", "check.c")
    assert len(assertions) > 145
