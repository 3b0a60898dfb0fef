"""gcc for each architecture, and a way to run what it builds. A test is skipped if its tools are missing."""

import shutil
import subprocess

import pytest

from gradkiln.runtime.targets import host_architecture

ARCHITECTURES = "x86_64", "aarch64"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def gcc(architecture, *arguments):
    return output(tool(f"{architecture}-linux-gnu-gcc"), "-std=c11", *arguments)


def built_and_run(architecture, *arguments):
    """Link a program in the current folder, and return what it prints."""
    is_foreign = architecture != host_architecture()
    gcc(architecture, *arguments, "-o", "program", *(["-static"] if is_foreign else []))
    return output(tool(f"qemu-{architecture}"), "./program") if is_foreign else output("./program")
