"""Floating-point functions on the CPU: vector polynomials for the common float32 ones, and libm for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusecut.codegen.kernel.arithmetic import Arithmetic
from fusecut.codegen.kernel.builder import Val

# IREE's polynomials for these match eager, apart from flushing denormals. Its others do not.
_POLYNOMIALS = ("exp", "tanh", "erf", "log1p", "expm1")
_INTRINSICS = {"abs": "fabs", "round": "roundeven"} | {name: name for name in ("floor", "ceil", "trunc", "copysign")}
# Up to here, a multiple of the 33-bit head of pi/2 is exact in float64.
_MAX_REDUCED_ANGLE = 2.0**20
_HALF_PI_HEAD = math.floor(math.pi / 2 * 2**32) / 2**32
_HALF_PI_TAIL = math.pi / 2 - _HALF_PI_HEAD + math.cos(math.pi / 2)


class CpuArithmetic(Arithmetic):
    def library(self, op: str, operands: list[Val], coarse: bool) -> Val:
        b, x = self.builder, operands[0]
        op = "exp" if op == "decay" else op
        if op in _INTRINSICS:
            return b.intrinsic(_INTRINSICS[op], *operands)
        if op in ("max", "min"):
            wins = b.compare("ogt" if op == "max" else "olt", *operands)
            return b.select(b.compare("uno", x, x), x, b.select(wins, *operands))
        if op in ("div", "div_by_constant"):
            return b.arith("divf", *operands[:2])
        if op == "fast_reciprocal":
            return b.arith("divf", 1.0, x)
        if op in ("sqrt", "rsqrt"):
            root = b.intrinsic("sqrt", x)
            return root if op == "sqrt" else b.arith("divf", 1.0, root)
        if x.element == "f32" and op == "log":  # the polynomial takes a denormal for the smallest normal number
            tiny = b.compare("olt", x, torch.finfo(torch.float32).tiny)
            scaled = b.select(tiny, b.arith("mulf", x, 2.0**24), x)
            log = b.op(f"math.log {scaled} : {x.type}", *x[1:])
            return b.select(tiny, b.arith("subf", log, 24 * math.log(2)), log)
        if x.element == "f32" and op in _POLYNOMIALS:
            return b.op(f"math.{op} {x} : {x.type}", *x[1:])
        if x.element == "f32" and op in ("sin", "cos"):
            small = b.compare("olt", b.intrinsic("fabs", x), _MAX_REDUCED_ANGLE)
            all_small = b.across_lanes(small, lambda p, q: b.arith("andi", p, q))
            return b.either(all_small, lambda: self._sine(x, quarter_turns=op == "cos"), lambda: self._libm(op, x))
        return self._libm(op, *operands)

    def _libm(self, op: str, *operands: Val) -> Val:
        name = op + "f" * (operands[0].element == "f32")
        return self.builder.call(name, *operands, attributes="attributes {hal.import.static}")

    def _series(self, x: Val, coefficients: Sequence[float]) -> Val:
        b = self.builder
        total = b.constant(coefficients[-1], x.element, x.lanes)
        for coefficient in reversed(coefficients[:-1]):
            total = b.intrinsic("fma", total, x, coefficient)
        return total

    def _sine(self, x: Val, quarter_turns: int) -> Val:
        """sin(x + quarter_turns * pi/2), by Taylor series on the nearest quarter turn."""
        b = self.builder
        wide = b.convert("llvm.fpext", x, "f64")
        turns = b.intrinsic("roundeven", b.arith("mulf", wide, 2 / math.pi))
        rest = b.intrinsic("fma", turns, -_HALF_PI_TAIL, b.intrinsic("fma", turns, -_HALF_PI_HEAD, wide))
        angle = b.select(b.compare("oeq", x, 0.0), x, b.convert("llvm.fptrunc", rest, "f32"))  # keeps -0.0
        square = b.arith("mulf", angle, angle)
        sine = b.arith("mulf", angle, self._series(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)]))
        cosine = self._series(square, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
        quadrant = b.arith("addi", b.convert("arith.fptosi", turns, "i32"), quarter_turns)
        value = b.select(b.compare("ne", b.arith("andi", quadrant, 1), 0), cosine, sine)
        return b.select(b.compare("ne", b.arith("andi", quadrant, 2), 0), b.arith("negf", value), value)

    def round_to_half(self, value: Val, dtype: torch.dtype) -> Val:
        if dtype == torch.float16:
            return super().round_to_half(value, dtype)
        b = self.builder
        word = b.convert("arith.bitcast", value, "i32")
        to_even = b.arith("addi", b.arith("andi", b.arith("shrui", word, 16), 1), 0x7FFF)
        rounded = b.arith("shrui", b.arith("addi", word, to_even), 16)
        return b.resize(b.select(b.compare("uno", value, value), 0x7FC0, rounded), "i16")
