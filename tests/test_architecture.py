"""What each layer may import, and what `import gradkiln` loads."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "frontend": {"codegen", "passes", "runtime", "ir"},
    "codegen": {"ir", "runtime"},
    "passes": {"ir"},
    "runtime": {"ir"},
    "ir": set(),
}


def layer_of(module):
    part = [*module.split("."), ""][1]
    return part if part in MAY_IMPORT else "frontend"


def modules(layer):
    for path in (ROOT / layer).rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts[layer == "frontend" :]
        yield ".".join(["gradkiln", *parts]).removesuffix(".__init__"), ast.parse(path.read_text(encoding="utf-8"))


def imported(statements):
    for node in statements:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield ast.literal_eval(node.args[0])


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    names = {name for _, tree in modules(layer) for name in imported(ast.walk(tree))}
    assert {layer_of(name) for name in names if name.startswith("gradkiln")} - {layer} == MAY_IMPORT[layer]
    assert not any(name.startswith("torch") for name in names)


def test_there_is_no_import_cycle():
    trees = dict(module for layer in MAY_IMPORT for module in modules(layer))
    needs = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imported(tree.body)} & trees.keys()
        for module, tree in trees.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(trees)


def test_importing_loads_no_compiler():
    script = "import sys, gradkiln; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    heavy = (
        "gradkiln._capture.recording.trace",
        "gradkiln.passes",
        "gradkiln.codegen",
        "llvmlite",
        "ml_dtypes",
        "mpi4py",
        "networkx",
        "onnx",
        "scipy",
        "rich",
        "torch",
    )
    assert "gradkiln.nn" in loaded and not [name for name in loaded if name.startswith(heavy)]
