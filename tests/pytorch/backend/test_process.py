"""The back end among threads, `fork`, Ctrl-C and the debugging tools."""

import gc
import os
import signal
import threading
import warnings

import pytest

import gradkiln as gk
from gradkiln.runtime import pool
from gradkiln.runtime.executable import Executable

torch = pytest.importorskip("torch")
from torch.testing import assert_close  # noqa: E402
from torch_backend import compiled  # noqa: E402

from gradkiln._pytorch.dynamo import part  # noqa: E402


def test_threads_and_fork():
    function, x = compiled(lambda x: (x @ x).tanh()), torch.randn(256, 256) / 16
    expected, threads = function(x), torch.get_num_threads()
    assert_close(expected, (x @ x).tanh())
    results = []
    workers = [threading.Thread(target=lambda: results.extend(function(x) for _ in range(10))) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    try:
        torch.set_num_threads(3)
        results.append(function(x))
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 31 and all(torch.equal(result, expected) for result in results)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(int((function(x).numpy() != expected.numpy()).any()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_pytorch_decides_the_number_of_threads_unless_gradkiln_has_been_told(monkeypatch):
    monkeypatch.setattr(pool._process, "threads", None)
    monkeypatch.setattr(pool._process, "pool", None)
    function, x, threads = compiled(lambda x: x @ x), torch.ones(256, 256), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        assert (function(x) == 256).all() and pool._process.pool is None
        gk.set_num_threads(2)
        assert (function(x) == 256).all() and pool._process.pool is not None
    finally:
        torch.set_num_threads(threads)


def test_ctrl_c_leaves_the_state_and_the_function_whole(monkeypatch):
    def function(count, x):
        count.add_((x @ x).sum())

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)

    ours, count, x = compiled(function), torch.zeros(()), torch.ones(4, 4)
    for owner, name in [(part, "run_passes"), (Executable, "_run_steps")]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupted)
            ours(count, x)
    ours(count, x)
    assert count == 64 and gc.isenabled()


def test_the_debugging_tools(tmp_path, monkeypatch):
    def logarithm(x):
        return x.log() + 1

    monkeypatch.setenv("GRADKILN_DUMP", str(tmp_path))
    function, before = compiled(logarithm), gk.debug.counters()
    for _ in range(2):
        function(torch.ones(3))
    with gk.debug.eager():
        function(torch.ones(3))
    assert gk.debug.counters() == {"traces": before["traces"] + 1, "runs": before["runs"] + 2}
    assert "test_process.py" in (tmp_path / "000-logarithm" / "00-trace.ir").read_text()
    with gk.debug.find_nans():
        assert function(torch.ones(3)).tolist() == [1, 1, 1]
        with pytest.raises(FloatingPointError, match=r"log.*test_process\.py"):
            function(-torch.ones(3))
