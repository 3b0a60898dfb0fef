"""Checks that a compiled function follows changes to Python's state."""

from comparing import assert_same

import gradkiln as gk

X = gk.ones(2)


def assert_follows(function, *changes):
    """After each change, compiled must equal eager, which the change must affect. Steady calls must not trace."""
    compiled, seen = gk.compile(function), []
    for change in (lambda: None, *changes):
        change()
        seen.append(function(X))
        assert_same(compiled(X), seen[-1], exact=True)
        traces = gk.debug.counters()["traces"]
        for _ in range(2):
            assert_same(compiled(X), seen[-1], exact=True)
        assert gk.debug.counters()["traces"] == traces, gk.debug.retrace_reasons(compiled)
        assert len(seen) == 1 or not gk.equal(*seen[-2:])


def setting(obj, name, value):
    return lambda: setattr(obj, name, value)
