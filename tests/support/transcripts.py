"""The commands in docs/walkthrough.md, with their output. Run this file to write the present output into that page."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

from gradkiln.cli.main import main

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "walkthrough.md"
_BLOCK = re.compile(r"(?<=^```console\n).*?(?=^```)", re.MULTILINE | re.DOTALL)


def _output(command):
    """Run a pipeline in examples/. gradkiln runs within this process, which saves starting it each time."""
    first, _, rest = command.partition(" | ")
    words, printed = shlex.split(first), io.StringIO()
    with contextlib.chdir(ROOT / "examples"):
        if "gradkiln" in words:
            start = words.index("gradkiln")
            variables = dict(word.split("=") for word in words[:start])
            with (
                mock.patch.dict(os.environ, variables),
                mock.patch.multiple(sys, path=list(sys.path), argv=list(sys.argv)),
                contextlib.redirect_stdout(printed),
            ):
                assert main(words[start + 1 :]) == 0
            command = rest or "cat"
        run = subprocess.run(command, shell=True, input=printed.getvalue(), capture_output=True, text=True, check=True)
    return run.stdout


def regenerated(text):
    def transcript(block):
        commands = [line.removeprefix("$ ") for line in block[0].splitlines() if line.startswith("$ ")]
        return "".join(f"$ {command}\n{_output(command)}" for command in commands)

    return _BLOCK.sub(transcript, text)


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
