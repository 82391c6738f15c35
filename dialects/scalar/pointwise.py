"""The scalar formula of each pointwise op, with eager's type promotion and edge values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from typing import Any

import torch

from fusecut.dialects.dtypes import math_type
from fusecut.dialects.ir.expr import Expr, Size
from fusecut.dialects.ir.graph import Node, Value, overloads, type_name
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.operands import Operands
from fusecut.dialects.scalar.terms import Term, apply, const, select


class Promotion(Enum):
    """The dtype that operands are converted to. Halves then widen to float32."""

    ARITHMETIC = auto()  # the result's; scalars keep float32 precision beside halves
    EXACT = auto()  # the result's, scalars included
    COMMON = auto()  # the operands' common dtype
    NONE = auto()  # each keeps its own


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Term]
    promotion: Promotion = Promotion.ARITHMETIC
    # The schema arguments that `function` takes, where it does not take them all.
    names: tuple[str, ...] = ()

    def __call__(self, at: Operands, node: Node, index: Sequence[Size]) -> Term:
        is_numeric = _numeric_arguments(node.target)
        names = self.names or tuple(is_numeric)
        numeric = {name for name in names if node.arg(name) is not None and is_numeric[name]}
        dtype = node.result.layout.dtype
        if self.promotion is Promotion.COMMON:
            dtype = _common_dtype(*(node.arg(name) for name in names if name in numeric))

        def operand(name: str) -> Any:
            arg = node.arg(name)
            if name not in numeric:
                return arg
            if name in ("condition", "mask") or self.promotion is Promotion.NONE:
                return at.broadcast(arg, index)
            is_scalar = not isinstance(arg, Value) or not arg.layout or not arg.layout.rank
            precise = is_scalar and self.promotion is Promotion.ARITHMETIC
            return at.broadcast(arg, index, math_type(dtype) if precise else dtype).to(math_type(dtype))

        return self.function(*map(operand, names))


@cache
def _numeric_arguments(overload: Any) -> dict[str, bool]:
    return {
        argument.name: type_name(argument.type) in ("Tensor", "number", "float")
        for argument in overload._schema.arguments
    }


def _common_dtype(*args: Any) -> torch.dtype:
    from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

    def sample(arg: Any) -> Any:
        if not isinstance(arg, Value):
            return 0 if isinstance(arg, Expr) else arg
        if arg.layout is None:
            return {"int": 0, "float": 0.0, "bool": False}[arg.kind]
        return torch.empty([0] * min(arg.layout.rank, 1), dtype=arg.layout.dtype, device="meta")

    return elementwise_dtypes(*map(sample, args), type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH)[1]


def _call(name: str) -> Callable[..., Term]:
    return partial(apply, name)


def _on_floats(name: str) -> Callable[[Term], Term]:
    return lambda x: apply(name, x) if x.dtype.is_floating_point else x


def _truth(name: str) -> Callable[[Term, Term], Term]:
    return lambda a, b: apply(name, a.to(torch.bool), b.to(torch.bool))


def _widened(x: Term) -> Term:
    return x.to(math_type(x.dtype))


def _is_infinite(x: Term) -> Term:
    return apply("abs", _widened(x)).eq(math.inf) if x.dtype.is_floating_point else const(False, torch.bool)


def _sign(x: Term) -> Term:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _sign_bit(x: Term) -> Term:
    return (apply("copysign", 1, x) if x.dtype.is_floating_point else x) < 0


def _abs(x: Term) -> Term:
    return apply("abs", x) if x.dtype.is_floating_point else select(x < 0, -x, x) if x.dtype.is_signed else x


def _clamp(x: Term, low: Term | None, high: Term | None) -> Term:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def _divisor(b: Term) -> Term:
    """An integer divisor, checked for zero."""
    return b if b.dtype.is_floating_point or (b.is_const() and b.data) else terms.make("divisor", b.dtype, (b,))


def _fmod(a: Term, b: Term) -> Term:
    return apply("fmod", a, b) if a.dtype.is_floating_point else apply("rem", a, _divisor(b))


def _wrong_sign(rest: Term, b: Term) -> Term:
    return rest.ne(0) & (rest < 0).ne(b < 0)


def _remainder(a: Term, b: Term) -> Term:
    rest = _fmod(a, b)
    return select(_wrong_sign(rest, b), rest + b, rest)


def _floor_divide(a: Term, b: Term) -> Term:
    rest = _fmod(a, b)
    if not a.dtype.is_floating_point:
        return a / _divisor(b) - _wrong_sign(rest, b).to(a.dtype)
    quotient = (a - rest) / b - _wrong_sign(rest, b).to(a.dtype)
    floor = apply("floor", quotient)
    floor = select(quotient - floor > 0.5, floor + 1, floor)
    return select(b.eq(0), a / b, select(quotient.eq(0), apply("copysign", 0, a / b), floor))


def _divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode == "trunc":
        return _on_floats("trunc")(a / _divisor(b))
    if b.is_const() and b.data and math.isfinite(b.data):
        return terms.make("div_by_constant", a.dtype, (a, b, const(1 / b.data, b.dtype)))
    return a / b


def _integer_power(base: Term, exponent: Term) -> Term:
    result = const(1, base.dtype)
    if exponent.is_const() and exponent.data >= 0:
        for bit in f"{exponent.data:b}":
            result = result * result * base if bit == "1" else result * result
        return result
    # Odd numbers repeat modulo 2**bits, and even ones reach zero, within the exponent's own bits.
    square = base
    for position in range(torch.iinfo(base.dtype).bits):
        result = select((apply("shr", exponent, position) & 1).ne(0), result * square, result)
        square = square * square
    reciprocal = select(_abs(base).eq(1), select((exponent & 1).ne(0), base, 1), 0)
    return select(exponent < 0, reciprocal, result)


def _power(base: Term, exponent: Term) -> Term:
    if base.dtype == torch.bool:
        return base | ~exponent
    return apply("pow", base, exponent) if base.dtype.is_floating_point else _integer_power(base, exponent)


def _power_of_scalar(x: Term, exponent: Term) -> Term:
    """Eager special-cases these exponents, which shows at -0.0 and -inf."""
    special: dict[float, Callable[[], Term]] = {
        0: lambda: const(1, x.dtype),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: apply("sqrt", x),
        -0.5: lambda: apply("rsqrt", x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if x.dtype.is_floating_point and exponent.is_const() and exponent.data in special:
        return special[exponent.data]()
    return _power(x, exponent)


def _shift(name: str) -> Callable[[Term, Term], Term]:
    def shift(x: Term, count: Term) -> Term:
        bits = torch.iinfo(x.dtype).bits
        beyond = apply("shr", x, bits - 1) if name == "shr" and x.dtype.is_signed else 0
        return select((count < 0) | (count >= bits), beyond, apply(name, x, count & (bits - 1)))

    return shift


def _sigmoid(x: Term) -> Term:
    return apply("sigmoid", x)


def _silu_backward(grad: Term, x: Term) -> Term:
    sigmoid = _sigmoid(x)
    return grad * sigmoid * apply("fma", x, 1 - sigmoid, 1)


_GELU_BETA, _GELU_KAPPA = math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Term, approximate: str) -> Term:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return _sigmoid(x * apply("fma", x * x, 2 * _GELU_BETA * _GELU_KAPPA, 2 * _GELU_BETA))
    return apply("normal_cdf", x)


def _gelu_backward(grad: Term, x: Term, approximate: str) -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * apply("fma", x * x, 6 * _GELU_BETA * _GELU_KAPPA, 2 * _GELU_BETA)
    else:
        slope = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * apply("fma", x, slope, gate)


def _lerp(start: Term, end: Term, weight: Term) -> Term:
    near = apply("abs", weight) < 0.5
    return apply("fma", select(near, weight, weight - 1), end - start, select(near, start, end))


def _identity(x: Term) -> Term:
    return x


def _formulas() -> dict[Any, Formula]:
    table: dict[Any, Formula] = {}

    def add(names: str, function: Callable[..., Term], *options: Any) -> None:
        table.update(dict.fromkeys(overloads(names), Formula(function, *options)))

    exact, common, none = Promotion.EXACT, Promotion.COMMON, Promotion.NONE

    add("add.Tensor add.Scalar", lambda a, b, alpha: a + b * alpha)
    add("sub.Tensor sub.Scalar", lambda a, b, alpha: a - b * alpha)
    add("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - a * alpha)
    add("mul.Tensor mul.Scalar", _call("mul"))
    add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", _divide)
    add("floor_divide.default", _floor_divide)
    add("fmod.Tensor fmod.Scalar", _fmod, exact)
    add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", _remainder, exact)
    add("pow.Tensor_Tensor pow.Scalar", _power, exact)
    add("pow.Tensor_Scalar", _power_of_scalar, exact)
    add("addcmul.default", lambda x, a, b, value: x + value * a * b)
    add("addcdiv.default", lambda x, a, b, value: x + value * (a / b))
    add("lerp.Scalar lerp.Tensor", _lerp)
    add("neg.default", _call("neg"))
    add("abs.default", _abs)
    add("sign.default sgn.default", _sign)
    add("reciprocal.default", lambda x: 1 / x)

    for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc", "lgamma"):
        add(f"{name}.default", _call(name))
    for name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
        add(f"{name}.default", _call(name))
    for name in ("floor", "ceil", "trunc", "round"):
        add(f"{name}.default", _on_floats(name))
    add("atan2.default", _call("atan2"), exact)
    add("hypot.default", _call("hypot"), exact)
    add("copysign.Tensor copysign.Scalar", _call("copysign"), exact)

    add("maximum.default clamp_min.default clamp_min.Tensor", _call("max"), exact)
    add("minimum.default clamp_max.default clamp_max.Tensor", _call("min"), exact)
    add("fmax.default", lambda a, b: select((a > b) | b.ne(b), a, b), exact)
    add("fmin.default", lambda a, b: select((a < b) | b.ne(b), a, b), exact)
    add("clamp.default clamp.Tensor hardtanh.default", _clamp, exact)
    add("where.self", select, exact)
    add("masked_fill.Scalar masked_fill.Tensor", lambda x, mask, value: select(mask, value, x), exact)

    for name in ("eq", "ne", "lt", "le"):
        add(f"{name}.Tensor {name}.Scalar", _call(name), common)
    add("gt.Tensor gt.Scalar", lambda a, b: a > b, common)
    add("ge.Tensor ge.Scalar", lambda a, b: a >= b, common)
    add("isnan.default", lambda x: x.ne(x), common)
    add("signbit.default", _sign_bit, common)
    add("isinf.default", _is_infinite, none)
    for name in ("and", "or", "xor"):
        add(f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor", _call(name))
        add(f"logical_{name}.default", _truth(name), none)
    add("bitwise_not.default", lambda x: ~x)
    add("logical_not.default", lambda x: ~x.to(torch.bool), none)
    add("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar", _shift("shl"))
    add("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar", _shift("shr"))
    add("__rshift__.Tensor __rshift__.Scalar", _shift("shr"))

    add("relu.default", lambda x: apply("max", x, 0))
    add("threshold_backward.default", lambda grad, x, threshold: select(x <= threshold, 0, grad))
    add("leaky_relu.default", lambda x, slope: select(x > 0, x, x * slope))
    add("sigmoid.default", _sigmoid)
    add("sigmoid_backward.default", lambda grad, y: grad * (1 - y) * y)
    add("tanh_backward.default", lambda grad, y: grad * apply("fma", -y, y, 1))
    add("silu.default", lambda x: x * _sigmoid(x))
    add("silu_backward.default", _silu_backward)
    add("gelu.default", lambda x, approximate: x * _gelu_gate(x, approximate))
    add("gelu_backward.default", _gelu_backward)
    add("native_dropout_backward.default", lambda grad, mask, scale: grad * mask.to(grad.dtype) * scale)

    # The conversion to the result's dtype, which follows every formula, is all that these do.
    add("_to_copy.default clone.default lift_fresh_copy.default", _identity, none, ("self",))
    add("copy.default", _identity, none, ("src",))
    add("full.default full_like.default new_full.default", _identity, exact, ("fill_value",))
    add("fill.Scalar fill.Tensor", _identity, exact, ("value",))
    add("scalar_tensor.default", _identity, exact, ("s",))
    return table


FORMULAS = _formulas()
