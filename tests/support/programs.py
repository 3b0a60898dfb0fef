"""Runs a generated program eagerly, compiled and in PyTorch, and compares all that can be observed."""

import contextlib
import itertools
import re
from typing import NamedTuple

import numpy as np
from comparing import assert_same, plain
from hardening import hardened, size_reports

import gradkiln as gk
from gradkiln.ir.op import IRError

# Where PyTorch refuses what gradkiln defines; docs/pytorch.md lists these.
TORCH_REFUSES = "modified by an inplace operation|is a view and|view was created in no_grad|single memory location"
# What `compile` refuses by design; docs/compile.md lists these.
COMPILE_REFUSES = "computed outside the compiled function|is written with history while another view"
# The same for docs/control-flow.md. As in PyTorch, a branch or a loop lets go of all its saved values at once.
CONTROL_REFUSES = (
    "data would decide|which is older|first trip differs|would go on outside|cannot pass through|second time"
)
# What eager mode may refuse alone, since more requires grad in compiled control flow.
NEEDS_HISTORY = "does not require grad|needs a tensor that requires grad|not have been used|second time"
# A trace also meets the errors of the bodies that would not run.
IN_ANY_BODY = f"{NEEDS_HISTORY}|is being used in an in-place operation|does not fit a .grad"
# What a program that works at some sizes may raise at others.
SIZE_ERRORS = RuntimeError, IndexError, ValueError
# Beyond this, sums of products of integers may round in float32, and errors grow quickly in float64.
EXACT_UP_TO = 4000


class Program(NamedTuple):
    """The body of `f(a, b, c)`, and the arguments of each call.

    The body also sees the leaf `k`, the buffer `s`, and `i`, which is half the smallest size.
    """

    dtype: str
    shape: tuple
    numel: int
    calls: tuple
    lines: tuple
    returns: str
    as_if_large: bool = False
    has_control: bool = False

    def source(self, parameters):
        lines = (part for line in self.lines for part in line.split("\n"))
        return "\n    ".join([f"def f({parameters}):", *lines, f"return {self.returns},"])


def environment(T, program):
    rng = np.random.default_rng(0)

    def data(*shape):
        return T.tensor(rng.integers(-3, 4, shape).astype(program.dtype))

    scope = {name: data(3 * program.numel + 1) for name in "pqw"} | {name: data(*program.shape) for name in "sk"}
    scope["w"].requires_grad_()
    scope["k"].requires_grad_()
    return {"T": T, "i": min(program.shape) // 2, **scope}


def _observe(tensors):
    return plain([(t, t.requires_grad, t.is_leaf, t.grad if t.is_leaf else None) for t in tensors])


def _observe_loosely(tensors):
    """Compiled, what requires grad on some path through branches and loops does on all, and may get zeros for None."""
    return plain([(t, t.grad if t.is_leaf and t.grad is not None else gk.zeros_like(t)) for t in tensors])


def _refresh(variables):
    """Until its `grad_fn` is looked at, PyTorch takes a view whose base has gained history for a leaf."""
    for value in variables.values():
        with contextlib.suppress(RuntimeError):
            getattr(value, "grad_fn", None)


def observations(T, program, jit):
    """Yield what can be seen after each call, after backward from its results, and after writing to those."""
    scope = environment(T, program) | {"refresh": _refresh}
    lines = program.lines if T is gk else [f"refresh(globals() | locals())\n{line}" for line in program.lines]
    exec(program._replace(lines=lines).source("a, b, c"), scope)
    observe = _observe_loosely if program.has_control else _observe
    function, seen = jit(scope["f"]), [scope[name] for name in "pqwsk"]
    for call in program.calls:
        arguments = eval(call, scope)
        results = function(*arguments)
        seen += [*arguments, *results]
        yield observe(seen)
        tensors = [*results, *arguments]
        chosen = tensors[::2] if program.has_control else [t for t in tensors if t.requires_grad][::2]
        if (tracked := [t.sum() for t in chosen if t.requires_grad]) or program.has_control:
            try:
                sum(tracked, T.zeros((), requires_grad=True)).backward()
            except RuntimeError as error:
                if "second time" not in str(error):
                    raise
                yield "released"
                return
            yield observe(seen)
        for result in results:
            if all(stride or size < 2 for size, stride in zip(result.shape, result.stride(), strict=True)):
                result.detach().neg_()
        yield observe(seen)


def _largest(observation):
    arrays = [array for row in observation for array in row if isinstance(array, np.ndarray)]
    return max((np.abs(array).max(initial=0) for array in arrays), default=0)


# A program that changes the shape of its state may fail in a later call, and must then fail everywhere.
CALL_ERRORS = RuntimeError, IndexError


def _expected(program, errors=CALL_ERRORS):
    steps = []
    try:
        for step in observations(gk, program, lambda function: function):
            if step != "released" and not _largest(step) <= EXACT_UP_TO:
                break
            steps.append(step)
    except IRError:
        raise
    except errors as error:
        steps.append(error)
    return steps


def _follow_compiled(program, expected, actual, who, errors=CALL_ERRORS):
    if not program.has_control:
        return _follow(expected, actual, COMPILE_REFUSES, who, errors)
    expected = [x for x in expected if type(x) is list or (x != "released" and not re.search(NEEDS_HISTORY, str(x)))]
    actual = (step for step in actual if step != "released" or _stop())
    refusals = f"{COMPILE_REFUSES}|{CONTROL_REFUSES}|{IN_ANY_BODY}"
    if re.search(r"^[sk]\.(unsqueeze|transpose)_", "\n".join(program.lines), re.MULTILINE):
        # A later call finds state of another shape, which such a body may not take.
        refusals += "|traced whether or not"
    return _follow(expected, actual, refusals, who, errors)


def _follow(expected, actual, refusals, who, errors=CALL_ERRORS):
    """Compare step by step, and return how many steps were compared."""
    for count, step in enumerate(expected):
        try:
            got = next(actual)
        except IRError:
            raise
        except errors as error:
            if isinstance(step, Exception) or re.search(
                refusals, " ".join([str(error), *getattr(error, "__notes__", ())])
            ):
                return count
            raise
        assert not isinstance(step, Exception), f"{who} accepts what eager refuses: {step}"
        assert_same(got, step, where=f"{who}, step {count}")
    return len(expected)


def check_program(program, torch=None):
    """Return how many steps agreed: compiled, and in PyTorch if that is given."""
    expected = _expected(program)
    with hardened(program.as_if_large):
        compiled = _follow_compiled(program, expected, observations(gk, program, gk.compile), "compiled")
    if torch is None or program.has_control or any("# overlaps" in line for line in program.lines):
        return compiled, 0
    # Which ops keep values for backward, and so which second passes fail, is each library's own choice.
    expected = [step for step in expected if step != "released" and "second time" not in str(step)[:80]]
    theirs = (step for step in observations(torch, program, lambda function: function) if step != "released" or _stop())
    return compiled, _follow(expected, theirs, f"{TORCH_REFUSES}|second time", "PyTorch")


class Outcome(NamedTuple):
    """For each of a program's sizes, how many steps agreed and whether it was traced anew. And why symbols failed."""

    steps: list
    is_traced: list
    failures: list


def check_sized_program(versions, dynamic=True):
    """Compile one program with symbolic sizes, and compare it with eager mode in `versions`, which differ in size."""
    first, scope = versions[0], {"T": gk}
    exec(first.source("a, b, c, k, s, i"), scope)
    compiled, steps, counts = gk.compile(scope["f"], dynamic=dynamic), [], [0]

    def shared(function):
        return lambda *arguments: compiled(*arguments, *(function.__globals__[name] for name in "ksi"))

    try:
        with hardened(first.as_if_large):
            for version in versions:
                gk.manual_seed(0)
                expected = _expected(version, SIZE_ERRORS)
                gk.manual_seed(0)
                actual = observations(gk, version, shared)
                steps.append(_follow_compiled(version, expected, actual, f"compiled at {version.shape}", SIZE_ERRORS))
                counts.append(len(size_reports(compiled)))
    except IRError as error:
        # A bound that a pass cannot prove costs a trace at fixed sizes, which was compared and counts as a failure.
        if len(steps) < len(versions) or not re.search("cannot tell whether|repeats elements", str(error)):
            raise
    failures = [report.failure for report in size_reports(compiled) if report.failure]
    return Outcome(steps, [old < new for old, new in itertools.pairwise(counts)], failures)


def _stop():
    raise RuntimeError("backward cannot run a second time here")
