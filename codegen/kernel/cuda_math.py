"""Floating-point functions on CUDA: libdevice, as in eager, and faster instructions where the result is coarse."""

from __future__ import annotations

import math

import torch

from fusecut.codegen.kernel.arithmetic import Arithmetic
from fusecut.codegen.kernel.builder import Val, vector_type

_LIBDEVICE_NAMES = {"abs": "fabs", "round": "rint"}


class CudaArithmetic(Arithmetic):
    def instruction(self, name: str, *operands: Val) -> Val:
        def scalar(*values: Val) -> Val:
            slots = ", ".join(f"${number}" for number in range(len(values) + 1))
            names, types = ", ".join(map(str, values)), ", ".join(["f32"] * len(values))
            text = f'llvm.inline_asm "{name}.f32 {slots};", "=f{",f" * len(values)}" {names} : ({types}) -> f32'
            return self.builder.op(text, "f32")

        return self.builder.per_lane(scalar, *operands)

    def cast(self, value: Val, source: torch.dtype, target: torch.dtype) -> Val:
        if source != torch.bfloat16 or value.lanes == 1:
            return super().cast(value, source, target)
        # A register holds two of them, and each comes out with one instruction.
        b, pairs = self.builder, value.lanes // 2
        words = b.op(f"llvm.bitcast {value} : {value.type} to {vector_type('i32', pairs)}", "i32", pairs)
        sides = b.arith("shli", words, 16), b.arith("andi", words, -1 << 16)
        return b.convert("arith.bitcast", b.pack([b.lane(sides[k % 2], k // 2) for k in range(value.lanes)]), "f32")

    def library(self, op: str, operands: list[Val], coarse: bool) -> Val:
        b, x, op = self.builder, operands[0], _LIBDEVICE_NAMES.get(op, op)
        if op in ("max", "min"):
            return b.intrinsic(f"{op}imum", *operands)
        if op == "div_by_constant":  # eager multiplies by the reciprocal too
            return b.arith("mulf", x, operands[2])
        if x.element == "f64":
            if op in ("div", "fast_reciprocal"):
                return b.arith("divf", *([1.0, x] if op == "fast_reciprocal" else operands))
            return b.call("__nv_exp" if op == "decay" else f"__nv_{op}", *operands)
        if op == "decay" or (op == "exp" and coarse):
            power = b.arith("mulf", x, math.log2(math.e))
            return self.instruction("ex2.approx.ftz" if op == "decay" else "ex2.approx", power)
        if op == "fast_reciprocal":
            return self.instruction("rcp.approx.ftz", x)
        if op == "div":
            return self.instruction("div.full" if coarse else "div.rn", *operands)
        if op == "sqrt":
            return self.instruction("sqrt.rn", x)
        return b.call(f"__nv_{op}f", *operands)
