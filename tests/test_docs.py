"""The examples in the README and the manual work, and the manual's links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from gradkiln.cli.main import main
from gradkiln.ir.parser import parse_graph

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", [page])], ids=lambda page: page.name)
def test_python_examples_run(page):
    source = "\n".join(blocks("python", [page]))
    assert "assert " in source
    exec(compile(source, str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize(
    "command", [line for block in blocks("sh") for line in block.splitlines() if line.startswith("gradkiln dump")]
)
def test_dump_commands_run(command, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    assert main(shlex.split(command)[1:]) == 0 and capsys.readouterr().out


def test_the_sample_graph_parses():
    assert [len(parse_graph(text).nodes) for text in blocks("text") if text.startswith("graph")] == [2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        text = (page.parent / file).read_text(encoding="utf-8")
        assert not anchor or anchor in [
            title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
