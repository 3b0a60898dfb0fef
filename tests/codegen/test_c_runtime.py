"""The runtime's sources are clean C, and Python, gcc and released artifacts agree on the pool's memory."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
from toolchains import ARCHITECTURES, built_and_run, gcc

from gradkiln.codegen.c.runtime import MACROS, runtime_sources
from gradkiln.runtime.flow import Action, Stop, flow_header
from gradkiln.runtime.header import Header
from gradkiln.runtime.pool import pool_header
from gradkiln.runtime.size_program import sizes_header
from gradkiln.runtime.targets import host_architecture
from gradkiln.runtime.team import team_header

WARNINGS = "-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Wcast-qual", "-Wmissing-prototypes", "-Werror"
# gcc wants permission for XGETBV, and only its newest releases have __isb.
INTRINSICS = {"x86_64": "-mxsave", "aarch64": '-D__isb(option)=__asm__ volatile("isb")'}


@pytest.fixture(autouse=True)
def among_the_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in runtime_sources().items():
        Path(name).write_text(text, encoding="utf-8")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gcc_has_no_warning(architecture):
    files, macros = sorted(Path().glob("*.c")), [f"-D{name}={value}" for name, value in MACROS.items()]
    gcc(architecture, "-c", "-O1", *WARNINGS, INTRINSICS[architecture], *macros, *files)
    assert len(list(Path().glob("*.o"))) == len(files) > 1


def layouts(header):
    return {
        tag: {"sizeof": dtype.itemsize} | {name: offset for name, (_, offset) in dtype.fields.items()}
        for tag, dtype in header.structs.items()
    }


def test_python_lays_the_structs_out_as_gcc_does():
    includes = ["#include <stddef.h>", "#include <stdio.h>", '#include "flow.h"']
    lines, expected = [*includes, "int main(void) {"], []
    headers = pool_header(), sizes_header(), team_header(), flow_header()
    for tag, layout in (pair for header in headers for pair in layouts(header).items()):
        for name, number in layout.items():
            query = f"sizeof(struct {tag})" if name == "sizeof" else f"offsetof(struct {tag}, {name})"
            lines.append(f'printf("{tag}.{name} %zu\\n", {query});')
            expected.append(f"{tag}.{name} {number}")
    for member in (*Action, *Stop):
        lines.append(f'printf("{member.name} %d\\n", {member.name});')
        expected.append(f"{member.name} {member.value}")
    Path("layouts.c").write_text("\n".join([*lines, "}"]))
    assert built_and_run(host_architecture(), "layouts.c").splitlines() == expected and len(expected) > 20


def test_what_python_shares_with_the_pools_of_released_artifacts_is_unchanged():
    found = layouts(pool_header())
    assert found["reference"] == {"sizeof": 16, "base": 0, "offset": 8}
    assert found["step"] == {"sizeof": 32, "kernel": 0, "references": 8, "tasks": 16, "parts": 24}
    assert (found["pool"]["sizeof"], found["member"]["sizeof"]) == (576, 128)
    members = "next first end harmless patience failed row commands counters bases steps sizes values own_steps"
    for tag, names in (("command", "action number base offset size"), ("course", f"{members} references times")):
        words = [*names.split(), "sizeof"]
        assert layouts(flow_header())[tag] == {name: 8 * number for number, name in enumerate(words)}
    address, count = ctypes.c_void_p, ctypes.c_uint64
    assert pool_header().functions == {
        "gradkiln_start": ctypes.CFUNCTYPE(None, address, count, address, count),
        "gradkiln_run": ctypes.CFUNCTYPE(count, address, address, count, address, address),
        "gradkiln_stop": ctypes.CFUNCTYPE(None, address),
    }


@pytest.mark.parametrize(
    "text",
    [
        "struct s { double a; };",
        "struct s { int a, b; };",
        "struct s { int a : 3; };",
        "struct s { int a[N]; };",
        "struct s { struct t a; };",
        "struct s { int (*f)(int); };",
        "#ifdef A\nstruct s { int a; };\n#endif",
        "union u { int a; };",
        "void f(int a[3]);",
    ],
)
def test_python_refuses_a_declaration_that_it_might_misread(text):
    with pytest.raises(ValueError, match="cannot read"):
        Header(text)


def test_the_c_compiler_is_loaded_only_while_the_cache_lacks_the_pool():
    script = "import sys, gradkiln as gk; print(gk.compile(gk.neg)(gk.ones(1)).item(), 'pycparser' in sys.modules)"
    environment = os.environ | {"GRADKILN_CACHE_DIR": "cache"}
    printed = [subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) for _ in range(2)]
    assert printed == ["-1.0 True\n", "-1.0 False\n"]
