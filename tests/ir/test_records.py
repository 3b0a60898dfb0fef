"""An op's record says all that other code needs to know of it."""

import ast
from pathlib import Path

import numpy as np
import pytest

from gradkiln.ir.access import flops
from gradkiln.ir.graph import Graph
from gradkiln.ir.op import Op
from gradkiln.ir.ops import OPS
from gradkiln.ir.traits import Kind
from gradkiln.ir.types import F32, I64, TensorType

ROOT = Path(__file__).parents[2]


def mentions_kinds(path):
    """Whether a file imports `Kind`, or reads an op's."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("gradkiln.ir"):
            if "Kind" in (alias.name for alias in node.names):
                return True
        elif isinstance(node, ast.Attribute) and node.attr == "kind" and ast.unparse(node.value).split(".")[-1] == "op":
            return True
    return False


def test_only_the_lowering_switches_on_kinds():
    paths = [path for layer in ("passes", "codegen", "runtime", "frontend") for path in (ROOT / layer).rglob("*.py")]
    assert [path.relative_to(ROOT).as_posix() for path in paths if mentions_kinds(path)] == [
        "codegen/loops/lowering.py"
    ]


def test_no_two_kinds_have_the_same_traits():
    answers = [vars(kind.value) | {"iteration": type(kind.value.iteration)} for kind in Kind]
    assert all(answers.count(own) == 1 for own in answers)


def test_a_record_overrides_the_traits_of_its_kind_for_itself_alone():
    op = Op("same", Kind.ELEMENTWISE, lambda x: x, np.copy, is_exact=True)
    assert op.is_exact and op.is_elementwise
    assert not OPS["exp"].is_exact


def test_a_misspelled_trait_is_refused():
    with pytest.raises(TypeError, match="is_exakt"):
        Op("same", Kind.ELEMENTWISE, lambda x: x, np.copy, is_exakt=True)


@pytest.mark.parametrize(
    ("name", "types", "attrs", "expected"),
    [
        ("exp", [TensorType(F32, (3, 5))], {}, 15),
        ("neg", [TensorType(I64, (3, 5))], {}, 0),
        ("copy", [TensorType(F32, (3, 5))], {"why": ""}, 0),
        ("sum", [TensorType(F32, (3, 5))], {"axes": (1,)}, 15),
        ("contract", [TensorType(F32, (3, 1, 7)), TensorType(F32, (1, 5, 7))], {"depth": 1}, 2 * 3 * 5 * 7),
    ],
)
def test_a_record_counts_its_flops(name, types, attrs, expected):
    graph = Graph()
    assert flops(graph.add(OPS[name], [graph.add_input(type) for type in types], attrs)) == expected
