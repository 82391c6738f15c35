"""Converts between float32 and the float8 formats, bit for bit as PyTorch does.

It uses integers, since the PTX that kernels are written in is older than the instructions for these formats.
"""

from __future__ import annotations

from functools import cache

import torch

from fusecut.codegen.kernel.builder import Builder, Val

_NAN = 0x7F
# For each format: the bits of its mantissa, and the bias of its exponent.
_FORMATS = {torch.float8_e4m3fn: (3, 7), torch.float8_e5m2: (2, 15)}


@cache
def _overflow(dtype: torch.dtype) -> int:
    """What a number out of range becomes: infinity in e5m2. In e4m3 it is NaN, or in newer releases the largest."""
    return int(torch.full((), torch.inf, dtype=torch.float32, device="cpu").to(dtype).view(torch.uint8))


def widen(b: Builder, byte: Val, dtype: torch.dtype) -> Val:
    """By way of float16, of which e5m2 is the upper byte."""
    word = b.arith("shli", b.resize(byte, "i16", signed=False), 8)
    if dtype == torch.float8_e5m2:
        return b.convert("llvm.fpext", b.convert("llvm.bitcast", word, "f16"), "f32")
    # One place lower, under the same sign, the bits are a float16 that is 256 times too small.
    moved = b.arith("andi", b.arith("shrsi", word, 1), ~0x4000)
    value = b.arith("mulf", b.convert("llvm.fpext", b.convert("llvm.bitcast", moved, "f16"), "f32"), 256.0)
    return b.select(b.compare("eq", b.arith("andi", byte, _NAN), _NAN), torch.nan, value)


def narrow(b: Builder, value: Val, dtype: torch.dtype) -> Val:
    """Rounds to the nearest, and a tie to the even one."""
    mantissa, bias = _FORMATS[dtype]
    dropped, word = 23 - mantissa, b.convert("arith.bitcast", value, "i32")
    magnitude = b.arith("andi", word, 0x7FFFFFFF)

    is_odd = b.arith("andi", b.arith("shrui", magnitude, dropped), 1)
    offset = (1 << dropped - 1) - 1 - (127 - bias << 23)
    normal = b.arith("shrui", b.arith("addi", b.arith("addi", magnitude, offset), is_odd), dropped)
    # Added to a number whose last place is the smallest subnormal one, a value is rounded to a count of those.
    large = 2.0 ** (24 - bias - mantissa)
    added = b.arith("addf", b.convert("arith.bitcast", magnitude, "f32"), large)
    subnormal = b.arith("andi", b.convert("arith.bitcast", added, "i32"), 0xFF)

    is_subnormal = b.compare("ult", magnitude, 128 - bias << 23)
    code = b.select(is_subnormal, subnormal, b.arith("minui", normal, _overflow(dtype)))
    code = b.select(b.compare("uno", value, value), _NAN, code)
    return b.resize(b.arith("ori", code, b.arith("andi", b.arith("shrui", word, 24), 0x80)), "i8")
