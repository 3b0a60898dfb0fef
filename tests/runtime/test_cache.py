"""The disk cache: whatever happens to its folder, compiled code is right."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest

import gradkiln as gk
from gradkiln.cli.main import main
from gradkiln.codegen.cpu import target
from gradkiln.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKILN_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def builds(function=gk.exp):
    """Compile and check a function, and return whether LLVM had to compile its kernel."""
    x = gk.linspace(-1, 1, 37)
    with mock.patch.object(target, "_optimised", wraps=target._optimised) as llvm:
        assert gk.allclose(gk.compile(lambda x: function(x))(x), function(x))
    return any("@k0(" in call.args[0] for call in llvm.call_args_list)


def python(script):
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True)


def test_an_entry_serves_one_code_target_and_release(monkeypatch):
    assert [builds(), builds(), builds(gk.tanh)] == [True, False, True]
    monkeypatch.setenv("GRADKILN_TARGET", target.runnable_targets()[0])
    assert [builds(), builds()] == [True, False]
    monkeypatch.setattr(cache, "VERSION", "99")
    assert [builds(), builds()] == [True, False]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_built_again(damage):
    builds()
    for path, _ in cache.entries():
        path.write_bytes(damage(path.read_bytes()))
    assert [builds(), builds()] == [True, False]


def test_an_entry_under_another_name_is_not_believed():
    cache.cached("a", lambda: b"first"), cache.cached("b", lambda: b"second")
    one, other = (path for path, _ in cache.entries())
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0]), one.write_bytes(contents[1])
    assert [cache.cached(key, lambda: b"new") for key in "ab"] == [b"new", b"new"]


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("mine")
    assert [builds(), builds()] == [True, True] and folder.read_text() == "mine"


def test_a_read_only_folder_is_still_read():
    builds()
    # Permissions would not stop a test that runs as root.
    refuse = mock.Mock(side_effect=PermissionError)
    with mock.patch.object(os, "utime", refuse), mock.patch.object(cache.tempfile, "NamedTemporaryFile", refuse):
        assert [builds(), builds(gk.tanh), builds(gk.tanh)] == [False, True, True]


def test_a_killed_writer_leaves_only_what_clearing_removes(folder):
    script = "import os; from gradkiln.runtime import cache; os.replace = lambda *_: os.kill(os.getpid(), 9)"
    assert python(script + "; cache.cached('key', lambda: b'half')").wait() == -signal.SIGKILL
    assert cache.cached("key", lambda: b"whole") == b"whole" and len(cache.entries()) == 2
    assert main(["cache", "clear"]) == 0 and not [path for path in folder.rglob("*") if path.is_file()]


def test_processes_write_read_and_evict_together():
    script = """
from gradkiln.runtime import cache
cache.MAX_BYTES = 16 * 8192
keys = [str(n % 60) for n in range(600)]
print(all(cache.cached(key, lambda: key.encode() * 1500) == key.encode() * 1500 for key in keys))
"""
    assert [process.communicate()[0] for process in [python(script) for _ in range(3)]] == ["True\n"] * 3


def test_the_least_recently_used_make_room(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 3 * 4096)
    for n in range(150):
        cache.cached(str(n), lambda: b"code")
        for path, _ in cache.entries():
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        assert cache.cached("0", lambda: b"built again") == b"code"
    assert cache.MAX_BYTES // 2 < sum(size for _, size in cache.entries()) <= cache.MAX_BYTES


def test_info_and_clear(folder, capsys):
    assert main(["cache", "info"]) == 0 and not folder.exists()
    cache.cached("key", lambda: bytes(1 << 20))
    (folder / "notes.txt").write_text("mine")
    assert [main(["cache", action]) for action in ("info", "clear", "info")] == [0, 0, 0]
    assert capsys.readouterr().out.replace(f"{folder}: ", "").splitlines() == [
        "0 entries, 0.0 MiB of at most 256 MiB",
        "1 entry, 1.0 MiB of at most 256 MiB",
        "removed 1 entry, 1.0 MiB",
        "0 entries, 0.0 MiB of at most 256 MiB",
    ]
    assert (folder / "notes.txt").read_text() == "mine"
