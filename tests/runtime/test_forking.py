"""A process may fork while another of its threads traces or compiles."""

import os
import sys

import pytest
from scripts import run_script
from threads import Pause

SUPPORT = os.path.dirname(sys.modules[Pause.__module__].__file__)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("where", ["trace", "passes", "cached_property"])
def test_fork_does_not_wait_for_a_compile(where):
    run_script(f"""
        import functools, signal, sys
        sys.path.insert(0, {SUPPORT!r})
        from threads import Pause, started
        from gradkiln._capture.compiled import graph_listeners

        class Pass:
            result = functools.cached_property(lambda self: pause.here())

        pause, log = Pause(), []
        graph_listeners.append((lambda *_: Pass().result) if {where!r} == "cached_property" else pause.here)
        stop = pause.in_trace if {where!r} == "trace" else int
        function = gk.compile(lambda x: (stop(), log.append(1), x + 1)[-1])
        with pause.during(lambda: function(gk.ones(1))):
            if not (child := os.fork()):
                signal.alarm(50)
                Pass().result
                os._exit(0 if started(lambda: function(gk.ones(1))).result().item() == 2 and log == [1] else 1)
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("begin", ["log.append(1)", "__import__('slow')"])
def test_fork_waits_for_a_trace_that_has_written_or_is_importing(begin, tmp_path):
    (tmp_path / "slow.py").write_text("import __main__\n__main__.pause.here()\nis_whole = True\n")
    run_script(f"""
        import sys, threading, time
        sys.path[:0] = {SUPPORT!r}, {str(tmp_path)!r}
        from threads import Pause, started
        from gradkiln._capture.compiled import graph_listeners
        from gradkiln.runtime import forking

        def fork():
            if not (child := os.fork()):
                is_whole = "slow" not in sys.modules or hasattr(sys.modules["slow"], "is_whole")
                os._exit(0 if is_whole and not log else 1)
            return os.waitpid(child, 0)[1]

        pause, log, is_put_off, has_forked = Pause(), [], threading.Event(), threading.Event()
        forking.time = type("Time", (), {{"sleep": lambda seconds: (is_put_off.set(), time.sleep(seconds))}})
        graph_listeners.append(lambda *_: has_forked.wait(50))
        with pause.during(gk.compile(lambda: ({begin}, pause.in_trace(), None)[-1])):
            (forked := started(fork)).add_done_callback(lambda _: has_forked.set())
            assert is_put_off.wait(50)
        assert forked.result() == 0
    """)
