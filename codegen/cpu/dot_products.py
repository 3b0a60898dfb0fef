"""The multiply-add of 32-bit words: each lane's sum gains the dot product of the narrow elements in two words.

| A word holds | Sums | Instruction | Without it |
| --- | --- | --- | --- |
| Four 8-bit integers | `int32` | VNNI's `vpdpbusd`; AArch64's `sdot` and `udot` | Even and odd bytes, in 16 bits |
| Two `bfloat16` | `float32` | `vdpbf16ps` | A shift, a mask and two FMAs |

Integer sums are exact on every target, and wrap as `int32` does. x86's `pmaddubsw` saturates, so it is used only for
factors whose stated range rules that out. `vdpbf16ps` counts denormal factors and sums as zero.

A register of words has any 32-bit type. What depends on one operand alone is emitted for each use; LLVM shares it.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from gradkiln.codegen.cpu.emitter import Vec
from gradkiln.codegen.cpu.target import Target
from gradkiln.ir.types import BF16, F32, I8, I16, I32, U8, DType

# The top bit of each byte of a word.
_TOP_BITS = 0x80808080
# Which elements of the words are multiplied: False stands for the even ones, and True for the odd.
Halves: TypeAlias = tuple[bool, ...]
_BOTH = (True, False)


class Factor(NamedTuple):
    """The elements in a word. Integers may be promised to be no larger in magnitude than `limit`."""

    dtype: DType
    limit: int | None = None

    @property
    def largest(self) -> int:
        """The largest magnitude of an integer."""
        return self.limit or (128 if self.dtype.is_signed else 255)


class Factors(NamedTuple):
    """What two words hold: `bfloat16` both, or 8-bit integers of either sign each."""

    left: Factor
    right: Factor

    @staticmethod
    def of(dtypes: tuple[DType, DType] | None) -> Factors | None:
        """Return the factors of a GEMM's `words`, if it has any."""
        return Factors(*map(Factor, dtypes)) if dtypes else None

    @property
    def accumulator(self) -> DType:
        """The type of the sums."""
        return F32 if self.left.dtype is BF16 else I32

    @property
    def signs_differ(self) -> bool:
        """Whether one is signed and the other is not."""
        return self.left.dtype.is_signed != self.right.dtype.is_signed

    def flipped(self) -> Factors:
        """Return the factors once the left words have been through `flip`."""
        return self._replace(left=Factor(U8 if self.left.dtype is I8 else I8))


def flip(words: Vec) -> Vec:
    """Move bytes by 128 into the range of the other sign. Then `a . b = flip(a) . b - flip(0) . b`."""
    return words ^ _TOP_BITS


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or target.has("avxvnni")


def needs_flip(target: Target, factors: Factors) -> bool:
    """Whether the target's instruction takes left bytes of the other sign.

    `multiply_add` is right even so, but takes two. A caller with many left words for each right one does better to
    `flip` them itself, and to correct its sums once.
    """
    if factors.left.dtype is BF16:
        return False
    if target.has("dotprod"):
        return factors.signs_differ
    return _has_vnni(target) and not factors.signs_differ


def has_instruction(target: Target, factors: Factors) -> bool:
    """Whether a multiply-add is one instruction, which needs no register beyond its operands."""
    return target.has("avx512bf16") if factors.left.dtype is BF16 else _has_vnni(target) or target.has("dotprod")


def passes(target: Target, factors: Factors | None) -> list[Halves]:
    """Return the loops over K in which a register tile is best summed.

    Without an instruction, the odd elements get one and the even another. Together they would need twice the
    registers for their operands, and each sum would wait for two additions in a row.
    """
    is_widened = factors and not has_instruction(target, factors) and not (factors.left.limit or factors.right.limit)
    return [(is_odd,) for is_odd in _BOTH] if is_widened else [_BOTH]


def multiply_add(sums: Vec, left: Vec, right: Vec, factors: Factors | None, halves: Halves = _BOTH) -> Vec:
    """Return `sums` plus, in each lane, the dot product of the words `left` and `right`, which may be scalars.

    `sums` has 4 lanes or more, a power of two. Without `factors` the operands are plain numbers of its type.
    `halves` may be one of the `passes`.
    """
    if factors is None:
        return left.fma(right, sums)
    target, lanes = sums.fn.module.target, sums.lanes
    assert lanes >= 4 and sums.dtype is factors.accumulator
    left, right = (words.splat(lanes).bits_as(I32) for words in (left, right))
    if lanes > target.lanes(I32):
        parts = zip(sums.halves(), left.halves(), right.halves(), strict=True)
        low, high = (multiply_add(*part, factors, halves) for part in parts)
        return low.shuffle(high, range(lanes))
    if factors.left.dtype is BF16:
        return _bfloat16(sums, left, right, halves)
    if needs_flip(target, factors):
        excess = multiply_add(sums.like(0), left.like(_TOP_BITS), right, factors.flipped())
        return multiply_add(sums, flip(left), right, factors.flipped()) - excess
    return (_aarch64 if target.is_aarch64 else _x86)(sums, left, right, factors, halves)


def _call(name: str, like: Vec, *operands: Vec | str) -> Vec:
    """Call an intrinsic whose result has the type of `like`."""
    return like.derive(like.fn.external(f"llvm.{name}", like.type, list(map(str, operands))))


def _bfloat16(sums: Vec, left: Vec, right: Vec, halves: Halves) -> Vec:
    if sums.fn.module.target.has("avx512bf16"):
        type = f"<{2 * sums.lanes} x bfloat>"
        pairs = (f"{type} {sums.fn.assign(f'bitcast {words} to {type}')}" for words in (left, right))
        return _call(f"x86.avx512bf16.dpbf16ps.{32 * sums.lanes}", sums, sums, *pairs)
    for is_odd in halves:
        # A bfloat16 is the upper half of a float32.
        a, b = ((words & 0xFFFF0000 if is_odd else words << 16).bits_as(F32) for words in (left, right))
        sums = a.fma(b, sums)
    return sums


def _widened(words: Vec, factor: Factor, is_odd: bool) -> Vec:
    """Widen the even bytes or the odd ones to 16 bits, each where its pair of bytes lies."""
    pairs = words.bits_as(I16)
    if factor.dtype.is_signed:
        return (pairs if is_odd else pairs << 8) >> 8
    return pairs.binary("lshr", 8) if is_odd else pairs & 0xFF


def _x86(sums: Vec, left: Vec, right: Vec, factors: Factors, halves: Halves) -> Vec:
    pmaddwd, pmaddubsw = {
        4: ("x86.sse2.pmadd.wd", "x86.ssse3.pmadd.ub.sw.128"),
        8: ("x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
        16: ("x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
    }[sums.lanes]
    has_vnni = _has_vnni(sums.fn.module.target)
    cannot_saturate = 2 * factors.left.largest * factors.right.largest < 1 << 15
    if factors.signs_differ and (has_vnni or cannot_saturate):
        unsigned, signed = (x.bits_as(I8) for x in ((right, left) if factors.left.dtype is I8 else (left, right)))
        if has_vnni:
            return _call(f"x86.avx512.vpdpbusd.{32 * sums.lanes}", sums, sums, unsigned, signed)
        ones = sums.fn.constant(1, I16, 2 * sums.lanes)
        return sums + _call(pmaddwd, sums, _call(pmaddubsw, ones, unsigned, signed), ones)
    if factors.left.dtype is factors.right.dtype is I8 and factors.right.largest < 128 and sums.lanes < 16:
        # `psignb` moves the left signs to the right, where no byte is -128. AVX-512 lacks it.
        psignb = "x86.avx2.psign.b" if sums.lanes == 8 else "x86.ssse3.psign.b.128"
        a, b = left.bits_as(I8), right.bits_as(I8)
        magnitudes, signed = (_call(psignb, a, x, a).bits_as(I32) for x in (a, b))
        return _x86(sums, magnitudes, signed, factors._replace(left=Factor(U8, factors.left.largest)), halves)
    for is_odd in halves:
        sums += _call(pmaddwd, sums, _widened(left, factors.left, is_odd), _widened(right, factors.right, is_odd))
    return sums


def _aarch64(sums: Vec, left: Vec, right: Vec, factors: Factors, halves: Halves) -> Vec:
    sign = "u" if factors.left.dtype is factors.right.dtype is U8 else "s"
    if sums.fn.module.target.has("dotprod"):
        return _call(f"aarch64.neon.{sign}dot.v4i32.v16i8", sums, sums, left.bits_as(I8), right.bits_as(I8))
    # A product of two bytes fits 16 bits, which are signed if either byte is.
    for is_odd in halves:
        products = _widened(left, factors.left, is_odd) * _widened(right, factors.right, is_odd)
        sums += _call(f"aarch64.neon.{sign}addlp.v4i32.v8i16", sums, products)
    return sums
