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


START = "import datetime, os, sys, time, gradkiln as gk, gradkiln.distributed as dist\n"
JOIN = "dist.init_process_group(); rank = dist.get_rank(); x = gk.ones(3)\n"
FAILURES = {
    "an exception": (JOIN + "if rank: raise KeyError('lost')\ntime.sleep(999)", "'lost'\nIt was raised on rank 1"),
    "an exception before the start": (
        "assert os.environ.get('PMI_RANK', os.environ.get('PMIX_RANK')) == '0', 'no data'\n" + JOIN,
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
