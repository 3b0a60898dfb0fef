"""Real jobs under `mpiexec`, on this machine alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="there is no mpiexec")
ROOT = Path(__file__).parents[2]


def job(count, *arguments):
    # A job that hangs fails its test, by the timeout.
    command = [MPIEXEC, "-n", str(count), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, stdin=subprocess.DEVNULL, check=False)


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_match_one_process(count, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKILN_CACHE_DIR", str(tmp_path))
    result = job(count, ranks.__file__)
    assert result.returncode == 0, result.stderr
    threads = f"threads={max(len(os.sched_getaffinity(0)) // count, 1)}"
    assert sorted(result.stdout.split()) == sorted([*(s.__name__ for s in ranks.SCENARIOS), threads] * count)
    # The ranks have filled one cache at once, and left nothing half written in it.
    assert (entries := list(tmp_path.rglob("*.gkcode"))) and {len(path.stem) for path in entries} == {64}


START = "import datetime, os, pickle, signal, subprocess, sys, threading, time\n"
START += "import gradkiln as gk, gradkiln.distributed as dist\n"
JOIN = "dist.init_process_group(); rank = dist.get_rank(); x = gk.ones(3)\n"
RANK = "os.environ.get('PMI_RANK', os.environ.get('PMIX_RANK'))"
FAILURES = {
    "an exception": (JOIN + "if rank: raise KeyError('lost')\ntime.sleep(999)", "'lost'\nIt was raised on rank 1"),
    "an exception before the start": (
        f"assert {RANK} == '0', 'no data'\n" + JOIN,
        "no data",
    ),
    "an exception that destroys the group": (
        JOIN + "try: dist.all_reduce(x / (1 // rank))\nfinally: dist.destroy_process_group()",
        "ZeroDivisionError",
    ),
    "a failed check in compiled code": (
        JOIN + "gk.compile(lambda i: dist.all_reduce(x[i]))(gk.tensor([7 * rank]))",
        "index 7 is out of bounds",
    ),
    "an early end": (JOIN + "if rank: sys.exit()\ndist.barrier()", "rank 0 calls barrier(), while rank 1 has ended"),
    "other collectives": (
        JOIN + "gk.compile(lambda: dist.all_reduce(x[rank:]))()",
        "rank 0 calls all_reduce(f32[3], combine=sum), while rank 1 calls all_reduce(f32[2], combine=sum)",
    ),
    "other parameters of the same size": (
        JOIN + "layers = gk.nn.Sequential(gk.nn.Linear(3, 3), gk.nn.Linear(3, 3))\n"
        "model = gk.nn.parallel.DistributedDataParallel(layers)\n"
        "layers[rank].requires_grad_(False); model(x).sum().backward()",
        "label=1.bias and 1 more of wrapper 0",
    ),
    "an object that cannot be pickled": (
        JOIN + "try: dist.broadcast_object_list([lambda: 0])\nexcept pickle.PicklingError: pass",
        "rank 0 has ended, while rank 1 calls broadcast_object_list",
    ),
    "an exception beside a thread that never ends": (
        "gk.runtime.distributed.launcher._SECONDS_TO_EXIT = 1\n"
        + JOIN
        + "threading.Thread(target=time.sleep, args=[999]).start()\nassert rank, 'stuck'",
        "stuck",
    ),
    "a rank that never comes": (
        "dist.init_process_group(timeout=datetime.timedelta(seconds=1))\n"
        "if dist.get_rank(): time.sleep(999)\n"
        "try: dist.barrier()\nexcept RuntimeError as error: print(error, file=sys.stderr)",
        "has waited 1 s for the other ranks",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_ends_the_job_and_says_why(name):
    script, message = FAILURES[name]
    result = job(2, "-c", START + script)
    assert result.returncode != 0 and message in result.stderr


@pytest.mark.parametrize("start", ["", JOIN], ids=["before the start", "later"])
def test_a_rank_that_fails_keeps_what_it_has_written(start, tmp_path):
    script = f"if {RANK} == '0': time.sleep(999)\nlog = open(sys.argv[1], 'w'); log.write('kept'); 1 / 0"
    assert job(2, "-c", START + start + script, tmp_path / "log").returncode != 0
    assert (tmp_path / "log").read_text() == "kept"


def test_an_interrupt_waits_for_the_end_of_a_collective():
    script = """
if rank: time.sleep(1)
else: threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try: dist.all_reduce(x); time.sleep(0 if rank else 999)
except KeyboardInterrupt: print("interrupted")
dist.barrier()
"""
    result = job(2, "-c", START + JOIN + script)
    assert (result.returncode, result.stdout) == (0, "interrupted\n"), result.stderr


def test_the_child_of_a_rank_fails_as_any_program_does():
    script = "if rank: print(subprocess.run([sys.executable, '-c', 'import gradkiln; 1 / 0']).returncode)"
    result = job(2, "-c", START + JOIN + script)
    assert (result.returncode, result.stdout) == (0, "1\n") and "ends the job" not in result.stderr


def test_the_demo_says_once_that_it_cannot_read():
    result = job(2, "-m", "gradkiln", "demo", "--text", "absent.txt")
    assert result.returncode == 1 and result.stderr.count("gradkiln:") == result.stderr.count("cannot read") == 1


def test_the_demo_trains_and_prints_once(tmp_path):
    (tmp_path / "verse.txt").write_text("so much depends upon a red wheel barrow\n" * 30, encoding="utf-8")
    result = job(2, "-m", "gradkiln", "demo", "--text", tmp_path / "verse.txt", "--steps", "40")
    assert result.returncode == 0, result.stderr
    assert (
        result.stdout.count("2 ranks of") == result.stdout.count("validation loss") == result.stderr.count("40/40") == 1
    )
    assert float(result.stdout.split()[-1]) < 2


def test_the_manuals_script_runs_on_two_ranks():
    script = (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8").split("```python\n")[1].partition("```")[0]
    result = job(2, "-c", script)
    assert result.returncode == 0 and result.stdout.count("loss") == 1, result.stderr
