"""Integer polynomials for symbolic sizes and index arithmetic. Their text is a Python expression.

A size symbol carries its example value in its name: `s3_1024` is at least 1 and was 1024 when traced. A symbol that
starts with `n` may have any sign (`n4_m2` was -2). Index symbols are those listed in a `Ranges`.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from types import CodeType
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
Size: TypeAlias = "int | Expr"
Ranges: TypeAlias = Mapping[str, "Size"]  # index symbol -> exclusive upper bound; the lower bound is 0

_UNKNOWN_EXAMPLE = 1024
_NO_RANGES: Ranges = {}


class Call(str):
    """A factor that is not a polynomial: `//`, `%`, `min`, `max`, `within`, or `python` text that stays unread."""

    op: str
    args: tuple[Size, ...]
    symbols: frozenset[str]

    @staticmethod
    def make(op: str, *args: Size, text: str = "") -> Expr:
        if op in ("//", "%"):
            text = f"(({args[0]}) {op} ({args[1]}))"
        call = Call(text or f"{op}({', '.join(map(str, args))})")
        call.op, call.args, call.symbols = op, args, symbols(*args)
        return Expr({(call,): 1})


class Expr:
    """A polynomial that is not a constant. Arithmetic returns a plain int when the symbols cancel."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        merged = dict(self.terms)
        for monomial, factor in terms(other).items():
            merged[monomial] = merged.get(monomial, 0) + factor
        return _polynomial(merged)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Expr({monomial: factor * other for monomial, factor in self.terms.items()}) if other else 0
        product: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right)) if right else left
                product[monomial] = product.get(monomial, 0) + a * b
        return _polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        parts = [
            "*".join(monomial if factor == 1 and monomial else (str(factor), *monomial))
            for monomial, factor in sorted(self.terms.items(), reverse=True)
        ]
        return " + ".join(parts).replace("+ -", "- ")


def _polynomial(parts: dict[Monomial, int]) -> Size:
    parts = {monomial: factor for monomial, factor in parts.items() if factor}
    return Expr(parts) if any(parts) else parts.get((), 0)


@lru_cache(maxsize=1024, typed=True)
def symbol(name: str) -> Expr:
    return Expr({(name,): 1})


def terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Expr) else {(): size}


def symbols(*sizes: Size) -> frozenset[str]:
    found: set[str] = set()
    for size in sizes:
        if isinstance(size, Expr):
            for monomial in size.terms:
                for atom in monomial:
                    found.update(atom.symbols if isinstance(atom, Call) else (atom,))
    return frozenset(found)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)  # type: ignore[arg-type]


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return sum((a * b for a, b in zip(left, right, strict=True)), 0)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else eval(_code(size), _SCOPE, values)


def evaluator(sizes: Iterable[Size]) -> Callable[[Mapping[str, int]], list[int]]:
    """Evaluates them all at once, which is faster than one at a time."""
    return partial(eval, compile(repr(list(sizes)), "<fusecut sizes>", "eval"), _SCOPE)


@cache
def _code(size: Expr) -> CodeType:
    return compile(repr(size), "<fusecut size>", "eval")


_BUILTINS: dict[str, Callable[..., float]] = {f.__name__: f for f in (min, max, abs, round, int, float)}
_BUILTINS["within"] = lambda size, limit: min(max(size, 0), limit - 1)
_SCOPE = {"math": math, "__builtins__": _BUILTINS}


def example_values(names: Iterable[str]) -> dict[str, int]:
    suffixes = {name: name.partition("_")[2].replace("m", "-") for name in names}
    return {name: int(suffix) if suffix else _UNKNOWN_EXAMPLE for name, suffix in suffixes.items()}


@cache
def example(size: Size) -> int:
    """The value that `size` had when the program was traced. For heuristics only."""
    return evaluate(size, example_values(symbols(size)))


@cache
def parse(text: str) -> Size:
    return _from_syntax(ast.parse(text.strip(), mode="eval").body)


def parse_list(text: str) -> tuple[Size, ...]:
    match ast.parse(text.strip(), mode="eval").body:
        case ast.List(items):
            return tuple(map(_from_syntax, items))
    raise ValueError(f"expected a list of sizes, got {text!r}")


def _from_syntax(node: ast.expr) -> Size:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.Name(name):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_from_syntax(operand)
        case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))) if 0 <= power <= 8:
            return product([_from_syntax(left)] * power)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_from_syntax(left), _from_syntax(right))
        case ast.Call(ast.Name("min" | "max" as name), [left, right]):
            return _CALLS[name](_from_syntax(left), _from_syntax(right), _NO_RANGES)
    names = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and (ast.unparse(part.value) != "math" or part.attr.startswith("_")):
            raise ValueError(f"{ast.unparse(node)!r} is not a size")
        if isinstance(part, ast.Name) and part.id not in (*_BUILTINS, "math"):
            names.add(part.id)
    return Call.make("python", *map(symbol, sorted(names)), text=f"({ast.unparse(node)})")


def exact_div(size: Size, divisor: Size) -> Size | None:
    """The quotient, if `divisor` divides `size` for all values of the symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None

    def leading(value: Size) -> tuple[Monomial, int]:
        return max(terms(value).items(), key=lambda term: (len(term[0]), term[0]))

    lead, lead_factor = leading(divisor)
    quotient: Size = 0
    while size != 0:
        monomial, factor = leading(size)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if not lead_factor or factor % lead_factor:
            return None
        step = _polynomial({tuple(rest): factor // lead_factor})
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _is_index(atom: str, ranges: Ranges) -> bool:
    return any(name in ranges for name in atom.symbols) if isinstance(atom, Call) else atom in ranges


def coefficients(size: Size, ranges: Ranges) -> dict[Monomial, Size]:
    """`size` as a polynomial in the index symbols, whose coefficients are polynomials in the size symbols."""
    found: dict[Monomial, Size] = {}
    for monomial, factor in terms(size).items():
        index = tuple(atom for atom in monomial if _is_index(atom, ranges))
        rest = tuple(atom for atom in monomial if atom not in index)
        found[index] = found.get(index, 0) + (Expr({rest: factor}) if rest else factor)
    return found


def _nonnegative(size: Size) -> bool:
    """Whether a polynomial in size symbols alone is never negative."""
    if isinstance(size, int):
        return size >= 0
    shifted: Size = 0
    for monomial, factor in size.terms.items():
        for atom in monomial:
            if isinstance(atom, Call):
                if atom.op == "python" or not all(map(_nonnegative, atom.args)):
                    return False
            elif not atom.startswith("s"):
                return False
        shifted += factor * product(symbol(atom) + (not isinstance(atom, Call)) for atom in monomial)
    return all(factor >= 0 for factor in terms(shifted).values())


def _largest(atom: str, ranges: Ranges) -> Size | None:
    """The largest value of an index atom, or None unless it is known to lie between 0 and a bound."""
    if not isinstance(atom, Call):
        return ranges[atom] - 1
    if atom.op in ("%", "within"):
        return atom.args[1] - 1
    span = bounds(atom.args[0], ranges)
    if atom.op == "//" and span and _nonnegative(span[0]):
        return floordiv(span[1], atom.args[1])
    return None


def bounds(size: Size, ranges: Ranges) -> tuple[Size, Size] | None:
    """Inclusive bounds on `size` in terms of the size symbols."""
    low: Size = 0
    high: Size = 0
    for monomial, factor in coefficients(size, ranges).items():
        if not monomial:
            low, high = low + factor, high + factor
        elif len(monomial) > 1 or (largest := _largest(monomial[0], ranges)) is None:
            return None
        elif _nonnegative(factor):
            high += factor * largest
        elif _nonnegative(-factor):
            low += factor * largest
        else:
            return None
    return low, high


def at_most(left: Size, right: Size, ranges: Ranges = _NO_RANGES) -> bool:
    """Whether `left <= right` can be proved."""
    span = bounds(right - left, ranges)
    return span is not None and _nonnegative(span[0])


def in_range(size: Size, limit: Size, ranges: Ranges) -> bool:
    return at_most(0, size, ranges) and at_most(size + 1, limit, ranges)


def _divide(size: Size, divisor: Size, ranges: Ranges) -> tuple[Size, Size]:
    """Some `(quotient, rest)` with `size == quotient * divisor + rest`."""
    quotient: Size = 0
    for monomial, factor in coefficients(size, ranges).items():
        if monomial:
            quotient += (exact_div(factor, divisor) or 0) * Expr({monomial: 1})
        elif (whole := exact_div(factor, divisor)) is not None:
            quotient += whole
        else:
            for sizes, number in terms(factor).items():
                if not sizes and isinstance(divisor, int):
                    quotient += number // divisor
                else:
                    quotient += exact_div(_polynomial({sizes: number}), divisor) or 0
    return quotient, size - quotient * divisor


def _digits(size: Size, limit: Size, ranges: Ranges) -> tuple[Size, Size, Size, Size] | None:
    """`(high, base, low, limit / base)` with `size == high * base + low` and `0 <= low < base`, for a base above 1."""
    bases: set[Size] = set()
    for monomial, factor in coefficients(size, ranges).items():
        if monomial and factor != 1:
            bases.add(math.gcd(*terms(factor).values(), *terms(limit).values()))
            if isinstance(factor, Expr) and _nonnegative(factor - 1):
                bases.add(factor)
    for base in sorted(bases - {1}, key=lambda base: (-example(base), str(base))):
        if (count := exact_div(limit, base)) is not None:
            high, low = _divide(size, base, ranges)
            if in_range(low, base, ranges):
                return high, base, low, count
    return None


def floordiv(size: Size, divisor: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    quotient, rest = _divide(size, divisor, ranges)
    if rest == 0 or in_range(rest, divisor, ranges):
        return quotient
    if digits := _digits(rest, divisor, ranges):
        return quotient + floordiv(digits[0], digits[3], ranges)
    return quotient + Call.make("//", rest, divisor)


def ceildiv(size: Size, divisor: Size, ranges: Ranges = _NO_RANGES) -> Size:
    return floordiv(size + divisor - 1, divisor, ranges)


def mod(size: Size, divisor: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size % divisor
    _, rest = _divide(size, divisor, ranges)
    if rest == 0 or in_range(rest, divisor, ranges):
        return rest
    if digits := _digits(rest, divisor, ranges):
        high, base, low, count = digits
        return mod(high, count, ranges) * base + low
    return Call.make("%", rest, divisor)


def within(size: Size, limit: Size, ranges: Ranges) -> Size:
    """`size` where it lies in `[0, limit)`, and some value of that range elsewhere: a safe index for a dead load."""
    if in_range(size, limit, ranges):
        return size
    if limit == 1 or at_most(size, -1, ranges) or at_most(limit, size, ranges):
        return 0
    if digits := _digits(size, limit, ranges):
        high, base, low, count = digits
        return within(high, count, ranges) * base + low
    return Call.make("within", size, limit)


def minimum(left: Size, right: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if at_most(left, right, ranges):
        return left
    return right if at_most(right, left, ranges) else Call.make("min", left, right)


def maximum(left: Size, right: Size, ranges: Ranges = _NO_RANGES) -> Size:
    if at_most(left, right, ranges):
        return right
    return left if at_most(right, left, ranges) else Call.make("max", left, right)


def substitute(size: Size, values: Mapping[str, Size], ranges: Ranges = _NO_RANGES) -> Size:
    """Replaces symbols and simplifies again. `ranges` describes the symbols of the result."""

    def atom_value(atom: str) -> Size:
        if not isinstance(atom, Call):
            return values[atom] if atom in values else symbol(atom)
        if atom.op == "python":
            return symbol(atom)
        left, right = (substitute(arg, values, ranges) for arg in atom.args)
        return _CALLS[atom.op](left, right, ranges)

    if isinstance(size, int):
        return size
    return sum((factor * product(map(atom_value, monomial)) for monomial, factor in size.terms.items()), 0)


_CALLS: dict[str, Callable[[Size, Size, Ranges], Size]] = {
    "//": floordiv,
    "%": mod,
    "within": within,
    "min": minimum,
    "max": maximum,
}
_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: lambda a, b: a + b,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.FloorDiv: floordiv,
    ast.Mod: mod,
}
