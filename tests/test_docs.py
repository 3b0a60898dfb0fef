"""The examples in the README and the manual work, and the manual's links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gradkiln.ir.parser import parse_graph

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", [page])], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(blocks("python", [page]))
    assert "assert " in source
    if "import onnx" in source:
        pytest.importorskip("onnx")
    exec(compile(source, str(page), "exec"), {"__name__": "example"})


COMMANDS = [block for block in blocks("sh") if block.startswith("gradkiln ")]


@pytest.mark.parametrize("block", COMMANDS, ids=lambda block: block.split()[1])
def test_commands_run(block, run):
    shutil.copytree(ROOT / "examples", "examples")
    np.save("x.npy", np.zeros((8, 784), np.float32))
    for program, *arguments in map(shlex.split, block.splitlines()):
        if program == "gradkiln":
            if "cuda" in arguments:
                pytest.importorskip("numba.cuda")
            assert run(*arguments)[0] == 0
        else:
            shutil.which("cc") or pytest.skip("there is no C compiler")
            subprocess.run([program, *arguments], check=True)


def test_the_sample_graph_parses():
    assert [len(parse_graph(text).nodes) for text in blocks("text") if text.startswith("graph")] == [2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\(([\w./]+)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    ):
        text = (page.parent / file).read_text(encoding="utf-8", errors="replace")
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
