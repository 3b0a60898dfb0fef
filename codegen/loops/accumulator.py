"""How a reduction accumulates, on every back end: in which type, from which value, and with which op."""

from __future__ import annotations

from gradkiln.codegen.loops.kernel import Reduction
from gradkiln.ir.ops import OPS
from gradkiln.ir.sizes import Dim, possible
from gradkiln.ir.types import F32, F64, DType, Scalar

# A float32 sum of more terms than this drifts visibly.
MAX_FLOAT32_TERMS = 256


def combining_op(reduction: Reduction) -> str:
    """Return the elementwise op that joins an accumulator and a term, or two accumulators."""
    return OPS[reduction.op].combine


def initial_value(reduction: Reduction, terms: Dim) -> tuple[Scalar, DType]:
    """Return the identity that an accumulator starts from, and its type, if it is to take so many terms.

    Scans of float32, and sums that may be long, accumulate in float64.
    """
    is_long_sum = combining_op(reduction) == "add" and possible(terms > MAX_FLOAT32_TERMS)
    widens = reduction.dtype is F32 and (reduction.is_scan or is_long_sum)
    dtype = F64 if widens else reduction.dtype
    identity = OPS[reduction.op].identity
    assert identity is not None, "every reduction has an identity"
    return identity(dtype), dtype
