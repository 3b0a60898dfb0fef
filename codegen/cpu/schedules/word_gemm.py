"""The GEMM of narrow factors: bytes that are summed in int32, or bfloat16 in float32.

`passes/simplify/words.py` has laid the operands out so that neighbouring terms fill 32-bit words in both. Seen in
words, this is the GEMM of `gemm.py` with a shorter K. It blocks, packs and prefetches them as it does floats, and only
its multiply-add differs, which is in `dot_products.py`. A shallow product of bytes takes `pipelined_gemm.py`.
"""

from __future__ import annotations

from dataclasses import replace

from gradkiln.codegen.cpu.context import KernelContext, Work
from gradkiln.codegen.cpu.schedules.gemm import GemmEmitter
from gradkiln.codegen.cpu.schedules.gemm_plan import plan_gemm
from gradkiln.codegen.cpu.schedules.pipelined_gemm import PipelinedEmitter, gains_by_pipelining
from gradkiln.codegen.loops.kernel import Access, Gemm, Kernel
from gradkiln.ir.op import IRError
from gradkiln.ir.ops.products import WORD_BYTES, is_in_words
from gradkiln.ir.sizes import Dim, exact_quotient


def has_words(kernel: Kernel, gemm: Gemm) -> bool:
    """Whether a GEMM's operands are such factors."""
    return is_in_words(kernel.params[gemm.a.param], kernel.params[gemm.b.param])


def _in_words(gemm: Gemm, kernel: Kernel) -> Gemm:
    """Restate a GEMM for two further parameters, which point to its operands' words."""
    words = kernel.params[gemm.a.param], kernel.params[gemm.b.param]
    problem = "a contraction of narrow factors needs them in words, as `simplify` leaves them"
    if not gemm.a_k_strides[-1:] == gemm.b_k_strides[-1:] == (1,):
        raise IRError(problem)

    def counted(elements: tuple[Dim, ...]) -> tuple[Dim, ...]:
        counts = [exact_quotient(count, WORD_BYTES // words[0].itemsize) for count in elements]
        if any(count is None for count in counts):
            raise IRError(problem)
        return tuple(count for count in counts if count is not None)

    k_sizes = (*gemm.k_sizes[:-1], *counted(gemm.k_sizes[-1:]))
    a_k_strides, b_k_strides = ((*counted(strides[:-1]), 1) for strides in (gemm.a_k_strides, gemm.b_k_strides))
    if len(k_sizes) > 1 and k_sizes[-1] == 1:
        k_sizes, a_k_strides, b_k_strides = k_sizes[:-1], a_k_strides[:-1], b_k_strides[:-1]
    a, b = (Access(number, counted(x.strides)) for number, x in enumerate((gemm.a, gemm.b), len(kernel.params)))
    return Gemm(gemm.dtype, a, b, k_sizes, a_k_strides, b_k_strides, words=words)


def emit_word_gemm(ctx: KernelContext, gemm: Gemm) -> Work:
    """Write the body of a kernel whose anchor is `gemm`."""
    kernel, restated = ctx.kernel, _in_words(gemm, ctx.kernel)
    values = tuple(restated if value is gemm else value for value in kernel.values)
    version = ctx.for_version(replace(kernel, params=(*kernel.params, gemm.dtype, gemm.dtype), values=values))
    version.params = [*ctx.params, *(ctx.params[x.param].as_type(gemm.dtype) for x in (gemm.a, gemm.b))]
    plan = plan_gemm(restated, kernel.domain.sizes, ctx.target)
    emitter = PipelinedEmitter if gains_by_pipelining(version, restated, plan) else GemmEmitter
    return emitter(version, restated, plan).emit()
