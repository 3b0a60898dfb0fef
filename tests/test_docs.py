"""The examples in the README and the manual work, and the manual's links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transcripts

from gradkiln.ir.parser import parse_graph
from gradkiln.runtime.targets import runnable_targets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", [page])], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, names = blocks("python", [page]), {"__name__": "example"}
    assert "assert " in "".join(examples)
    for source in examples:
        # The examples before one that needs an extra have run by now.
        for extra in re.findall(r"^(?:import|from) (onnx|torch|transformers)\b", source, re.MULTILINE):
            pytest.importorskip(extra)
        exec(compile(source, str(page), "exec"), names)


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


@pytest.mark.skipif("x86-64-v3" not in runnable_targets(), reason="the page shows code for AVX2")
def test_the_walkthrough_shows_the_real_dumps():
    text = transcripts.PAGE.read_text(encoding="utf-8")
    assert transcripts.regenerated(text) == text, "run python tests/support/transcripts.py, and read the prose again"


def apply_diff(diff, root):
    for name, hunks in re.findall(r"^\+\+\+ (.*)\n((?:(?!\+\+\+ ).*\n)*)", diff, re.MULTILINE):
        text = (root / name).read_text(encoding="utf-8") if (root / name).exists() else ""
        for lines in (hunk.splitlines(keepends=True) for hunk in hunks.split("@@\n")):
            old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
            assert text.count(old) == 1, f"{name} has no one place like {old!r}"
            text = text.replace(old, new)
        (root / name).write_text(text, encoding="utf-8")


def test_the_recipes_for_extending_work(tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("torch")
    page, layers = [ROOT / "docs" / "extending.md"], ("ir", "passes", "codegen", "runtime")
    for folder in ("frontend", "tests", *layers):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for diff in blocks("diff", page):
        apply_diff(diff, tmp_path)
    # The copy is found before the installed package.
    (tmp_path / "gradkiln").symlink_to("frontend")
    for layer in layers:
        (tmp_path / "frontend" / layer).symlink_to(tmp_path / layer)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    for program, *arguments in map(shlex.split, blocks("sh", page)):
        command = [sys.executable, *([] if program == "python" else ["-m", program]), *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and re.search(r"[1-9]\d* passed", done.stdout), done.stdout + done.stderr


def test_the_sample_graph_parses():
    assert [len(parse_graph(text).nodes) for text in blocks("text") if text.startswith("graph")] == [2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\(([\w./]+)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    ):
        text = (page.parent / file).read_text(encoding="utf-8", errors="replace")
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]


@pytest.mark.parametrize("page", ["architecture.md", "extending.md", "glossary.md"])
def test_the_files_and_folders_that_a_page_names_exist(page):
    folders = "frontend", "ir", "passes", "codegen", "runtime", "tests"
    paths = [f"/{path.relative_to(ROOT)}" for name in folders for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    names = re.findall(r"`([\w/]+(?:\.py|\.c|\.h|/))`", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    assert names and [name for name in names if not any(p.endswith(f"/{name.rstrip('/')}") for p in paths)] == []
