"""The scalar ops of a loop body as MLIR ops. A device adds its math library and its way to report an error.

Halves are held as their 16 bits, so that no pass of IREE can drop a rounding. Products and sums are never contracted:
`x * s - max(x * s)` must be zero at the maximum.
"""

from __future__ import annotations

import math
import struct

import torch

from fusecut.codegen.kernel import float8
from fusecut.codegen.kernel.builder import Builder, Val, bits
from fusecut.dialects.dtypes import FLOAT8S, HALVES, KERNEL_ELEMENTS
from fusecut.dialects.scalar.terms import COMPARISONS

_FLOAT_OPS = {"add": "addf", "sub": "subf", "mul": "mulf", "neg": "negf"}
_INTEGER_OPS = {"add": "addi", "sub": "subi", "mul": "muli", "and": "andi", "or": "ori", "xor": "xori", "shl": "shli"}


def stored_element(dtype: torch.dtype) -> str:
    return "i8" if dtype == torch.bool else KERNEL_ELEMENTS[dtype]


class Arithmetic:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def library(self, op: str, operands: list[Val], coarse: bool) -> Val:
        """A floating-point function. With `coarse`, the result is rounded to half precision before anyone sees it."""
        raise NotImplementedError

    def constant(self, value: float, dtype: torch.dtype, lanes: int = 1) -> Val:
        if dtype == torch.float16:
            (value,) = struct.unpack("<h", struct.pack("<e", value))
        elif dtype == torch.bfloat16:
            (value,) = struct.unpack("<h", struct.pack("<f", value)[2:])
        return self.builder.constant(value, KERNEL_ELEMENTS[dtype], lanes)

    def identity(self, op: str, dtype: torch.dtype, lanes: int = 1) -> Val:
        """The value that a fold by `op` starts from."""
        value: float = op in ("mul", "and")
        if op in ("max", "min"):
            if dtype.is_floating_point:
                value = -math.inf if op == "max" else math.inf
            else:
                value = torch.iinfo(dtype).min if op == "max" else torch.iinfo(dtype).max
        return self.constant(value, dtype, lanes)

    def apply(self, op: str, dtype: torch.dtype, *operands: Val, coarse: bool = False) -> Val:
        """A primitive on operands of `dtype`."""
        b = self.builder
        if op in COMPARISONS:
            if dtype.is_floating_point:
                return b.compare("une" if op == "ne" else f"o{op}", *operands)
            return b.compare(op if op in ("eq", "ne") else "su"[not dtype.is_signed] + op, *operands)
        if not dtype.is_floating_point:
            return self._integer(op, dtype, *operands)
        if op in _FLOAT_OPS:
            return b.arith(_FLOAT_OPS[op], *operands)
        if op == "fma":
            return b.intrinsic(op, *operands)
        if op in ("sigmoid", "normal_cdf"):
            return getattr(self, op)(dtype, operands[0], coarse)
        return self.library(op, list(operands), coarse)

    def sigmoid(self, dtype: torch.dtype, x: Val, coarse: bool) -> Val:
        power = self.library("exp", [self.builder.arith("negf", x)], coarse)
        return self.library("fast_reciprocal", [self.builder.arith("addf", power, 1.0)], coarse)

    def normal_cdf(self, dtype: torch.dtype, x: Val, coarse: bool) -> Val:
        error = self.library("erf", [self.builder.arith("mulf", x, math.sqrt(0.5))], coarse)
        return self.builder.intrinsic("fma", error, 0.5, 0.5)

    def _integer(self, op: str, dtype: torch.dtype, *operands: Val) -> Val:
        b, sign = self.builder, "si" if dtype.is_signed else "ui"
        if dtype == torch.bool:
            op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        if op in _INTEGER_OPS:
            return b.arith(_INTEGER_OPS[op], *operands)
        if op == "neg":
            return b.arith("subi", 0, *operands)
        if op in ("div", "rem") and dtype.is_signed:  # the smallest integer over -1 would trap
            top, bottom = operands
            negates = b.compare("eq", bottom, -1)
            result = b.arith(op + sign, top, b.select(negates, 1, bottom))
            return b.select(negates, b.arith("subi", 0, top), result) if op == "div" else result
        return b.arith(op + sign, *operands)

    def cast(self, value: Val, source: torch.dtype, target: torch.dtype) -> Val:
        b, element = self.builder, KERNEL_ELEMENTS[target]
        if source in FLOAT8S or target in FLOAT8S:
            return float8.widen(b, value, source) if source in FLOAT8S else float8.narrow(b, value, target)
        if source == torch.bfloat16:
            return b.convert("arith.bitcast", b.arith("shli", b.resize(value, "i32", signed=False), 16), "f32")
        if source == torch.float16:
            return b.convert("llvm.fpext", b.convert("llvm.bitcast", value, "f16"), "f32")
        if target in HALVES:
            return self.round_to_half(value, target)
        if source.is_floating_point and target.is_floating_point:
            return b.convert("llvm.fpext" if target == torch.float64 else "llvm.fptrunc", value, element)
        if source.is_floating_point:
            # Like c10, small integers wrap. A float out of range gives some integer, not LLVM's poison.
            whole = b.convert("arith.fptosi", value, "i64" if target in (torch.int64, torch.uint8) else "i32")
            return b.resize(b.op(f"llvm.freeze {whole} : {whole.type}", *whole[1:]), element)
        if target.is_floating_point:
            wide = b.resize(value, f"i{max(bits(value.element), 32)}", source.is_signed)
            return b.convert("arith.sitofp", wide, element)
        return b.resize(value, element, source.is_signed)

    def round_to_half(self, value: Val, dtype: torch.dtype) -> Val:
        b = self.builder
        return b.convert(
            "llvm.bitcast", b.convert("llvm.fptrunc", value, "f16" if dtype == torch.float16 else "bf16"), "i16"
        )
