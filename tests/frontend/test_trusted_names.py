"""The watcher names parts of gradkiln by strings, so a part that is renamed would lose its treatment in silence."""

import ast
import pkgutil
from pathlib import Path

import pytest

import gradkiln
from gradkiln._capture.guarding import watching
from gradkiln._capture.guarding.watching.objects import _PLAIN_CLASSES


def nodes_in(package, kind):
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(package.__file__).parent.rglob("*.py")]
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


NAMES = sorted({node.value for node in nodes_in(watching, ast.Constant) if str(node.value).startswith("gradkiln.")})


def test_the_lists_are_found():
    assert {"gradkiln.optim.", "gradkiln.nn.parameter", "gradkiln._ops.random.Generator"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_named_part_is_defined_there(name):
    found = pkgutil.resolve_name(name := name.removesuffix("."))
    is_module = not hasattr(found, "__qualname__")
    assert name == (found.__name__ if is_module else f"{found.__module__}.{found.__qualname__}")


def test_the_plain_classes_exist():
    assert set(_PLAIN_CLASSES) <= {node.name for node in nodes_in(gradkiln, ast.ClassDef)}
