"""Between the example values of a traced graph (fake tensors, symbolic numbers) and the IR's layouts and sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from fusecut.dialects.dtypes import ELEMENT_TYPES
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.frontend.graphs.storage import storage_of

# Stands in for a size that depends on run-time values, in estimates of memory and time.
_ESTIMATED_SIZE = 1024
_KINDS = {"bool": (bool, torch.SymBool), "int": (int, torch.SymInt), "float": (float, torch.SymFloat)}


def values_by_name(function: Graph, sizes: Mapping[sympy.Symbol, int]) -> dict[str, int]:
    """The values of a function's symbols, which are named after Dynamo's."""
    by_number = {symbol.name[1:]: size for symbol, size in sizes.items()}
    names = {arg.attrs[attr.SIZE] for arg in function.args if attr.SIZE in arg.attrs}
    return {name: by_number[number] for name in names if (number := name[1:].partition("_")[0]) in by_number}


class Examples:
    """`planned` are the sizes that the passes should expect, where they are not those that Dynamo saw."""

    def __init__(
        self,
        fake_mode: FakeTensorMode | None,
        arguments: Iterable[Any],
        planned: Mapping[sympy.Symbol, int] | None = None,
    ) -> None:
        self.fake_mode, self.planned = fake_mode or FakeTensorMode(), planned or {}
        # What the IR refers to by number: constants, callables, and the examples of opaque tensors.
        self.objects: list[Any] = []
        # Stands for any saved object, such as a device mesh. AOTAutograd only asks whether it is one.
        self.an_object: Any = None
        self.symbols: dict[sympy.Symbol, str] = {}
        self.sym_ints: dict[str, torch.SymInt] = {}
        self.sizes: dict[sympy.Expr, Size | None] = {}
        for argument in arguments:
            is_strided = storage_of(argument) is not None
            for size in (*argument.shape, *argument.stride()) if is_strided else [argument]:
                self._bind(size)

    def _bind(self, size: Any) -> None:
        if not isinstance(size, torch.SymInt) or not size.node.is_symbolic() or not size.node.expr.is_Symbol:
            return
        if not size.node.has_hint() or isinstance(size.node.hint, torch.SymInt):  # the second is a jagged size
            return
        symbol = size.node.expr
        example = self.planned.get(symbol, int(size.node.hint))
        prefix = "s" if size.node.shape_env.bound_sympy(symbol).lower >= 1 else "n"
        name = self.symbols.setdefault(symbol, f"{prefix}{symbol.name[1:]}_{example}".replace("-", "m"))
        self.sym_ints[name] = size

    def number(self, captured: Any) -> int:
        self.objects.append(captured)
        return len(self.objects) - 1

    def size(self, size: int | torch.SymInt) -> Size | None:
        """None unless the function's arguments determine it."""
        if isinstance(size, int):
            return size
        if size.node.is_nested_int():
            return None
        return self.size_of_formula(size.node.expr)

    def _stride(self, stride: int | torch.SymInt) -> Size | None:
        """PyTorch multiplies `max(1, size)` for a stride. That differs from `size` only where there is no element."""
        if isinstance(stride, int) or stride.node.is_nested_int() or not stride.node.expr.has(functions.Max):
            return self.size(stride)
        return self.size_of_formula(
            stride.node.expr.replace(_is_at_least_one, lambda call: max(call.args, key=_is_not_one))
        )

    def size_of_formula(self, formula: sympy.Expr) -> Size | None:
        if formula not in self.sizes:
            self.sizes[formula] = self._parse(formula) if formula.free_symbols <= self.symbols.keys() else None
        return self.sizes[formula]

    def _parse(self, formula: sympy.Expr) -> Size | None:
        try:
            return expr.parse(_Printer(self.symbols).doprint(formula))
        except (ValueError, SyntaxError, NotImplementedError):
            return None

    def layout(self, example: torch.Tensor, offset: int | torch.SymInt = 0) -> Layout:
        device = str(example.device)
        is_plain = storage_of(example) is not None and example.dtype in ELEMENT_TYPES
        if is_plain and not (example.is_conj() or example.is_neg() or example._is_zerotensor()):
            found: list[Any] = [*map(self.size, example.shape), *map(self._stride, (*example.stride(), offset))]
            if None not in found:
                rank = example.dim()
                return Layout(tuple(found[:rank]), tuple(found[rank:-1]), example.dtype, device, found[-1])
        known = [self.size(size) for size in example.shape]
        sizes = tuple(_ESTIMATED_SIZE if size is None else expr.example(size) for size in known)
        strides = Layout.contiguous(sizes, example.dtype, device).strides
        return Layout(sizes, strides, example.dtype, device, opaque=self.number(example))

    def value(self, example: Any) -> Value:
        if isinstance(example, torch.Tensor):
            return Value(self.layout(example))
        kind = next((kind for kind, types in _KINDS.items() if isinstance(example, types)), "any")
        if kind == "any" and self.an_object is None:
            self.an_object = example
        return Value(kind)

    def sym_int(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        total: Any = 0
        for monomial, factor in size.terms.items():
            for atom in monomial:
                factor = factor * (self._sym_call(atom) if isinstance(atom, expr.Call) else self.sym_ints[atom])
            total = total + factor
        return total

    def _sym_call(self, call: expr.Call) -> Any:
        scope = {"min": torch.sym_min, "max": torch.sym_max, "int": torch.sym_int, "float": torch.sym_float}
        return eval(call, {"math": math, **scope}, dict(self.sym_ints))

    def tensor(self, layout: Layout) -> torch.Tensor:
        """A new fake tensor."""
        sizes, strides = ([self.sym_int(size) for size in each] for each in (layout.sizes, layout.strides))
        with self.fake_mode, enable_python_dispatcher():
            return torch.empty_strided(sizes, strides, dtype=layout.dtype, device=layout.device)

    def like(self, saved: Value | Size) -> Any:
        """An example of a value that forward saves."""
        if not isinstance(saved, Value):
            return self.sym_int(saved)
        if saved.layout:
            return self.tensor(saved.layout) if saved.layout.opaque is None else self.objects[saved.layout.opaque]
        if saved.kind == "any":
            return self.an_object
        if attr.SIZE in saved.attrs:
            return self.sym_ints[saved.attrs[attr.SIZE]]
        with self.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            return self.fake_mode.shape_env.create_unbacked_symint()


def _is_at_least_one(formula: sympy.Expr) -> bool:
    return isinstance(formula, functions.Max) and len(formula.args) == 2 and 1 in formula.args


def _is_not_one(formula: sympy.Expr) -> bool:
    return bool(formula != 1)


class _Printer(PythonPrinter):
    def __init__(self, names: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self.names[symbol]

    def _print_Max(self, formula: functions.Max) -> str:
        return self._folded("max", formula)

    def _print_Min(self, formula: functions.Min) -> str:
        return self._folded("min", formula)

    def _folded(self, name: str, formula: sympy.Expr) -> str:
        first, *rest = map(self._print, formula.args)
        return f"{name}(" * len(rest) + first + "".join(f", {text})" for text in rest)
