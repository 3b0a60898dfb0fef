"""Words the refusal of a declared range. Its advice is tried first, since other ranges may bring out other facts."""

from __future__ import annotations

import contextlib
from typing import Any

from gradkiln._core.dims import ConstraintViolationError
from gradkiln.aot._dynamic_shapes import revised
from gradkiln.aot._narrowing import Narrowing
from gradkiln.aot._tracing import EntrySpec, TracedCall
from gradkiln.ir.printer import printable

# Nearly all advice works at the first trial.
_MOST_TRIALS = 4


def refusal(spec: EntrySpec, narrowing: Narrowing) -> ConstraintViolationError:
    """Return the error for an entry point whose `narrowing` has findings."""
    written = {root.name: root.dim for root in spec.varying.roots.values()}
    dims: dict[str, Any] = written
    findings, trial = list(narrowing.findings), spec
    for _ in range(_MOST_TRIALS):
        step = narrowing.advice()
        dims = {name: revised(dim, name, step) for name, dim in dims.items()}
        trial = trial._replace(varying=trial.varying.revised(step))
        with contextlib.ExitStack() as undo:
            narrowing = Narrowing(TracedCall(trial, undo).trace.sizes.scope, trial.varying.roots)
        if not narrowing.findings:
            break
        findings += narrowing.findings
    advice = {name: dim for name, dim in dims.items() if repr(dim) != repr(written[name])}
    findings = list(dict.fromkeys(findings))
    lines = [f"cannot export {spec.name!r}: it does not hold for all the sizes in dynamic_shapes"]
    lines += [f"  {finding}" for finding in findings]
    lines += [f"For {printable(name)}, write {dim!r} instead of {written[name]!r}" for name, dim in advice.items()]
    error = ConstraintViolationError("\n".join(lines))
    error.findings, error.advice = findings, advice
    return error
