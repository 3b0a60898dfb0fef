"""Turns registers of narrow numbers, a 32-bit word in each lane, into what a multiply-add takes."""

from __future__ import annotations

from typing import NamedTuple

from gradkiln.codegen.cpu.dot_products import Factor, Factors, flip, needs_flip
from gradkiln.codegen.cpu.emitter import Vec, type_name
from gradkiln.codegen.cpu.target import Target
from gradkiln.codegen.loops.scalar import cast
from gradkiln.ir.ops.quantization import LARGEST_CODE
from gradkiln.ir.types import BF16, F16, F32, I8, I32, U8, DType

_WORD_BITS = 32
_LOW_NIBBLES, _NIBBLE_SIGNS = 0x0F0F0F0F, 0x88888888
# Shuffles that stay within so many bytes of a register are the cheap ones on every target.
_SHUFFLE_BYTES = 16
_ACTIVATIONS = Factor(I8, LARGEST_CODE)


def widened(x: Vec) -> Vec:
    """Convert to float32, by the processor's own instruction for float16 if it has one."""
    target = x.fn.module.target
    if x.dtype is not F16 or (target.triple.startswith("x86") and target.vector_bytes < 32):
        return cast(x, F32)
    halves = f"<{x.lanes} x half>" if x.lanes > 1 else "half"
    return x.derive(f"fpext {halves} {x.fn.assign(f'bitcast {x} to {halves}')} to {type_name(F32, x.lanes)}", F32)


def _interleaved(even: Vec, odd: Vec) -> list[Vec]:
    """From words with terms 0, 2, 4, 6 and words with 1, 3, 5, 7, make words with 0 to 3 and words with 4 to 7."""
    lanes, count = even.lanes, 4 * even.lanes

    def zipped(start: int) -> Vec:
        places = [first + start + i for first in range(0, count, _SHUFFLE_BYTES) for i in range(_SHUFFLE_BYTES // 2)]
        order = [place + side for place in places for side in (0, count)]
        return even.bits_as(U8).shuffle(odd.bits_as(U8), order).bits_as(I32)

    # Each now has both words of two lanes in every four.
    low, high = zipped(0), zipped(_SHUFFLE_BYTES // 2)
    picks = [first + side + i for first in range(0, lanes, 4) for side in (0, lanes) for i in (0, 2)]
    return [low.shuffle(high, [pick + half for pick in picks]) for half in range(2)]


class Format(NamedTuple):
    """What a word holds: numbers of so many `bits`, the first in the lowest, which are signed if `dtype` is."""

    dtype: DType
    bits: int

    @property
    def terms(self) -> int:
        """The numbers in a word."""
        return _WORD_BITS // self.bits

    def number(self, words: Vec, term: int) -> Vec:
        """Return one number of each word, as float32."""
        if self.dtype is BF16:
            return (words & 0xFFFF0000 if term else words << 16).bits_as(F32)
        if self.dtype is F16:
            halves = words.bits_as(F16)
            return widened(halves.shuffle(halves, range(term, halves.lanes, 2)))
        if self.dtype.is_signed:
            code = (words << _WORD_BITS - self.bits * (term + 1)) >> _WORD_BITS - self.bits
        else:
            code = words.binary("lshr", self.bits * term) & (1 << self.bits) - 1
        return code.convert("sitofp", F32)

    def factors(self, target: Target) -> Factors:
        """Return how the result of `in_bytes` is multiplied with int8: with the sign that the target is quickest at."""
        if self.bits == 4:
            # These bytes are small enough to count as of either sign.
            wants_signed = needs_flip(target, Factors(Factor(U8), _ACTIVATIONS))
            return Factors(Factor(I8 if wants_signed else U8, 15), _ACTIVATIONS)
        signed = Factors(Factor(I8), _ACTIVATIONS)
        return signed.flipped() if needs_flip(target, signed) else signed

    def excess(self, target: Target) -> int:
        """Return how much larger than its code each byte from `in_bytes` is."""
        if self.bits == 4:
            return 8 * self.dtype.is_signed
        return 128 * (self.dtype.is_signed - self.factors(target).left.dtype.is_signed)

    def in_bytes(self, words: Vec) -> list[Vec]:
        """Return the codes as words of four bytes, in order."""
        is_moved = self.excess(words.fn.module.target) != 0
        if self.bits == 8:
            return [flip(words) if is_moved else words]
        nibbles = words ^ _NIBBLE_SIGNS if is_moved else words
        return _interleaved(nibbles & _LOW_NIBBLES, nibbles.binary("lshr", 4) & _LOW_NIBBLES)
