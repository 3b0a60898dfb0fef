"""What each layer may import, with imports in functions and for types counted too, and what `import gradkiln` loads."""

import ast
import functools
import graphlib
import re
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
# The steps of `compile`, each of which may import those before it.
CAPTURE_STEPS = ["recording", "guarding", "replaying"]


def stated_layers():
    """Return the height of each part of the front-end, from the table in the manual."""
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d+) \| (`.*?) \|", text, re.MULTILINE)
    return {name.strip("/").removesuffix(".py"): int(n) for n, names in rows for name in re.findall("`(.*?)`", names)}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def layer_of(module):
    return part_of(module) if part_of(module) in MAY_IMPORT else "frontend"


@functools.cache
def sources():
    trees = {}
    for layer in MAY_IMPORT:
        for path in (ROOT / layer).rglob("*.py"):
            parts = path.relative_to(ROOT / "frontend" if layer == "frontend" else ROOT).with_suffix("").parts
            name = ".".join(["gradkiln", *parts]).removesuffix(".__init__")
            trees[name] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


def is_forward_reference(node):
    """`Tensor` is a recursive type: its methods are the ops, whose annotations name it."""
    return (
        isinstance(node, ast.If) and ast.unparse(node) == "if TYPE_CHECKING:\n    from gradkiln._tensor import Tensor"
    )


def imported(node):
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield name if name in sources() else node.module
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not is_forward_reference(node):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


@functools.cache
def needs():
    return {module: set(imported(tree)) & sources().keys() for module, tree in sources().items()}


def edges():
    return [(module, needed) for module in needs() for needed in needs()[module]]


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    assert {layer_of(b) for a, b in edges() if layer_of(a) == layer} - {layer} == MAY_IMPORT[layer]


def test_the_front_end_keeps_the_order_that_the_manual_states():
    heights = stated_layers()
    assert heights.keys() == {part_of(module) for module in sources() if layer_of(module) == "frontend"}
    across = [(a, b) for a, b in edges() if layer_of(b) == "frontend" and part_of(a) != part_of(b)]
    assert [(a, b) for a, b in across if heights[part_of(a)] <= heights[part_of(b)]] == []


def test_a_step_of_compile_needs_no_later_one():
    def step(module):
        folder = module.removeprefix("gradkiln._capture.").partition(".")[0]
        return CAPTURE_STEPS.index(folder) if folder in CAPTURE_STEPS else len(CAPTURE_STEPS)

    within = [(a, b) for a, b in edges() if part_of(a) == part_of(b) == "_capture"]
    assert {step(a) for a, _ in within} == {0, 1, 2, 3}
    assert [(a, b) for a, b in within if step(a) < step(b)] == []


def test_there_is_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(needs()).static_order())) == len(sources())


def test_no_import_is_hidden_in_a_call():
    nodes = [(module, node) for module, tree in sources().items() for node in ast.walk(tree)]
    calls = [(module, ast.unparse(node.func)) for module, node in nodes if isinstance(node, ast.Call)]
    # The command line imports the module that its user names, and a .pt2 file names the classes of its results.
    assert [module for module, name in calls if name.endswith(("import_module", "__import__"))] == [
        "gradkiln._pytorch.reading.exported.files",
        "gradkiln.cli.python_objects",
    ]


def test_only_the_importer_of_its_graphs_imports_pytorch():
    users = [module for module, tree in sources().items() if any(name.startswith("torch") for name in imported(tree))]
    assert all(module.startswith(("gradkiln._pytorch.reading", "gradkiln._pytorch.dynamo")) for module in users)


def loaded_by(script):
    command = [sys.executable, "-c", f"import sys\n{script}\nprint(*sys.modules)"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_importing_loads_no_compiler():
    loaded = loaded_by("import gradkiln")
    ours = "_capture.recording.trace", "_capture.guarding.watching", "passes", "codegen"
    theirs = "llvmlite", "ml_dtypes", "mpi4py", "networkx", "onnx", "pycparser", "scipy", "rich", "torch"
    heavy = (*(f"gradkiln.{name}" for name in ours), *theirs)
    assert "gradkiln.nn" in loaded and not [name for name in loaded if name.startswith(heavy)]


def test_a_step_can_be_recorded_and_compiled_without_guards():
    loaded = loaded_by("""
import gradkiln as gk
from gradkiln._backend.compiling import compile_graph
from gradkiln._capture.recording.trace import Trace

def descend(model, optimizer, x):
    loss = gk.utils.checkpoint.checkpoint(model, x).square().sum()
    for parameter, grad in zip(model.parameters(), gk.autograd.grad(loss, list(model.parameters()))):
        parameter.grad = grad
    optimizer.step()
    return loss

def make():
    gk.manual_seed(0)
    model = gk.nn.Linear(3, 2)
    return model, gk.optim.Adam(model.parameters(), 0.1), gk.randn(4, 3)

ours, twin, trace = make(), make(), Trace()
graph = trace.finish([trace.read(trace.run(descend, ours, {}))])
assert gk.equal(ours[0].weight, twin[0].weight)
run, addresses = compile_graph(graph), trace.memory.addresses()
for _ in range(3):
    (loss,) = run([addresses[value] for value in graph.inputs])
    assert abs(loss.array.item() - descend(*twin).item()) < 1e-4
assert gk.allclose(ours[0].weight, twin[0].weight, atol=1e-5)
""")
    assert "gradkiln.codegen.cpu.backend" in loaded and "gradkiln._capture.guarding.watching" not in loaded
