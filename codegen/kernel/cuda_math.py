"""Floating-point functions on CUDA: libdevice, as in eager, and faster instructions where the result is coarse."""

from __future__ import annotations

import math

import torch

from fusecut.codegen.kernel.arithmetic import Arithmetic
from fusecut.codegen.kernel.builder import Val, vector_type

_LIBDEVICE_NAMES = {"abs": "fabs", "round": "rint"}
# log2 of the normal distribution's tail beyond x, from the highest power down. This minimax fit gives the tail to
# 2e-5 of itself up to 5.5, where eager's `1 + erf` has no digit left, and it falls steadily from there on.
_LOG2_TAIL = (-1.5948487e-6, 5.7439332e-5, -9.0236026e-4, 8.4133629e-3, -0.053795615, -0.45860535, -1.1512007, -1.0)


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

    def sigmoid(self, dtype: torch.dtype, x: Val, coarse: bool) -> Val:
        """Beside 1, a subnormal power counts for nothing."""
        if not coarse or dtype != torch.float32:
            return super().sigmoid(dtype, x, coarse)
        power = self.instruction("ex2.approx.ftz", self.builder.arith("mulf", x, -math.log2(math.e)))
        return self.instruction("rcp.approx.ftz", self.builder.arith("addf", power, 1.0))

    def normal_cdf(self, dtype: torch.dtype, x: Val, coarse: bool) -> Val:
        """It takes half of the instructions of libdevice's `erf`."""
        if not coarse or dtype != torch.float32:
            return super().normal_cdf(dtype, x, coarse)
        b, distance = self.builder, self.library("abs", [x], coarse)
        power = b.intrinsic("fma", distance, *_LOG2_TAIL[:2])
        for coefficient in _LOG2_TAIL[2:]:
            power = b.intrinsic("fma", power, distance, coefficient)
        tail = self.instruction("ex2.approx.ftz", power)
        return b.select(b.compare("olt", x, 0.0), tail, b.arith("subf", 1.0, tail))

    def coarse_tanh(self, x: Val) -> Val:
        """libdevice's branches, so that no element starts before the last has ended. This is right to 2e-6."""
        b, distance, square = self.builder, self.library("abs", [x], True), self.builder.arith("mulf", x, x)
        power = self.instruction("ex2.approx.ftz", b.arith("mulf", distance, 2 * math.log2(math.e)))
        far = b.intrinsic("fma", self.instruction("rcp.approx.ftz", b.arith("addf", power, 1.0)), -2.0, 1.0)
        near = b.arith("mulf", x, b.intrinsic("fma", b.intrinsic("fma", square, 2 / 15, -1 / 3), square, 1.0))
        return b.select(b.compare("olt", distance, 1 / 8), near, self.instruction("copysign", x, far))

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
        if op == "tanh" and coarse:
            return self.coarse_tanh(x)
        if op == "fast_reciprocal":
            return self.instruction("rcp.approx.ftz", x)
        if op == "div":
            return self.instruction("div.full" if coarse else "div.rn", *operands)
        if op == "sqrt":
            return self.instruction("sqrt.rn", x)
        return b.call(f"__nv_{op}f", *operands)
