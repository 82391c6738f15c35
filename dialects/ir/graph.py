"""The Python graph of a module's functions, ops and values: what the passes read and edit.

Constants and lists, which are ops of their own in the torch dialect, appear here as plain Python arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch

from fusecut.dialects.depthwise import CONVOLVE
from fusecut.dialects.ir import attributes as attr, expr
from fusecut.dialects.ir.expr import Expr, Size
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target
from fusecut.dialects.tuning import Tuning

# The ops of the fusecut dialect. ops.py says what each means.
GROUP = "fusecut.group"
ATTENTION = "fusecut.attention"
MATMUL = "fusecut.matmul"
VIEW = "fusecut.view"
UPDATE = "fusecut.update"
CLONE = "fusecut.clone"
WRITE_BACK = "fusecut.write_back"
CALL = "fusecut.call"
INVOKE = "fusecut.invoke"
COND = "fusecut.cond"
WHILE = "fusecut.while"
CONSTANT = "fusecut.constant"
RNG_STATE = "fusecut.rng_state"
RESERVE = "fusecut.reserve"
COUNTER = "fusecut.counter"
DRAW = "fusecut.draw"
PACK_BITS = "fusecut.pack_bits"
UNPACK_BITS = "fusecut.unpack_bits"
OFFLOAD = "fusecut.offload"
FETCH = "fusecut.fetch"
ARRIVED = "fusecut.arrived"
MAX_POOL = "fusecut.max_pool"
MAX_POOL_POSITION = "fusecut.max_pool_position"
MAX_POOL_GRADIENT = "fusecut.max_pool_gradient"
AVERAGE_POOL = "fusecut.average_pool"
AVERAGE_POOL_GRADIENT = "fusecut.average_pool_gradient"
WITH_BODIES = (GROUP, ATTENTION)
# Rows in groups, such as the tokens of each expert, times a matrix for each group.
GROUPED_MATMUL = torch.ops.aten._grouped_mm.default
MATMULS = (MATMUL, GROUPED_MATMUL)
ROOTS = (*MATMULS, ATTENTION, CONVOLVE)
# The ops that call functions of the module, and the attributes that name those.
CALLEES = {INVOKE: (attr.CALLEE,), COND: (attr.THEN, attr.OTHERWISE), WHILE: (attr.CONDITION, attr.STEP)}


class Source(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        """Text that can be printed, even for a path that is not UTF-8."""
        return f"{self.file}:{self.line}".encode(errors="backslashreplace").decode()


class Value:
    """An SSA value. `kind` is tensor, rng, journal, int, float, bool or any; the first three have a layout."""

    __slots__ = ("attrs", "kind", "layout", "node")
    layout: Layout

    def __init__(self, type_: Layout | str, kind: str = "tensor", attrs: Mapping[str, Any] | None = None) -> None:
        self.kind = type_ if isinstance(type_, str) else kind
        self.layout = None if isinstance(type_, str) else type_  # type: ignore[assignment]
        self.node: Node | None = None
        self.attrs = dict(attrs or {})  # of a function argument

    def twin(self) -> Value:
        """A new value of the same type that owns its storage."""
        return Value(self.layout.at(0), self.kind) if self.layout else Value(self.kind)

    @property
    def root(self) -> Value:
        """The value that this one is a view of, or itself."""
        value = self
        while value.node and value.node.is_view:
            value = value.node.args[0]
        return value

    @property
    def offset(self) -> Size:
        """Elements from the root's first element to this value's."""
        return self.layout.offset + self.node.args[0].offset if self.node and self.node.is_view else 0

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes if self.layout else 0


class Node:
    """An op. `target` is a PyTorch overload, with `args` in schema order, or the name of a fusecut op."""

    __slots__ = ("args", "attrs", "body", "is_view", "results", "source", "target")

    def __init__(
        self,
        target: Any,
        args: Sequence[Any],
        results: Sequence[Value],
        attrs: Mapping[str, Any] | None = None,
        source: Source | None = None,
        body: Graph | None = None,
    ) -> None:
        self.target, self.args, self.results = target, list(args), list(results)
        self.attrs, self.source, self.body = dict(attrs or {}), source, body
        self.is_view = _is_strided_view(self)
        for result in results:
            result.node = self

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def name(self) -> str:
        """A name for reports: `aten.mm.default`, or what a call, an update or a matmul runs."""
        if self.target == MATMUL:
            return str(matmul_overload(self))
        return self.attrs.get(attr.OP) or self.attrs.get(attr.NAME) or str(self.target)

    @property
    def overload(self) -> Any:
        """The PyTorch op whose schema describes `args`, else the target."""
        return overload_named(self.attrs[attr.OP]) if self.target == UPDATE else self.target

    @property
    def operands(self) -> list[Value]:
        found: list[Value] = []
        for arg in self.args:
            if type(arg) is Value:
                found.append(arg)
            elif type(arg) is list:
                found += [leaf for leaf in leaves(arg) if type(leaf) is Value]
        return found

    @property
    def callees(self) -> list[str]:
        return [self.attrs[name] for name in CALLEES.get(self.target, ())]

    @property
    def root(self) -> Node | None:
        """The matmul, attention or convolution in a group, whose other ops are then its epilogue."""
        return next((op for op in reversed(self.body.nodes) if op.target in ROOTS), None) if self.body else None

    @property
    def is_backward(self) -> bool:
        return self.attrs.get(attr.ORIGIN) == "backward"

    @property
    def window(self) -> Layout:
        """The part of an update's first operand that its op is applied to."""
        return _window(self.attrs.get(attr.WINDOW), self.result.layout)

    @property
    def symbols(self) -> frozenset[str]:
        """The size symbols that running this op needs."""
        found = set(expr.symbols(*(leaf for leaf in leaves(self.args) if isinstance(leaf, Expr))))
        for value in (*self.operands, *self.results):
            found |= value.layout.symbols if value.layout else set()
        if self.target == UPDATE:
            found |= self.window.symbols
        return frozenset(found.union(*(node.symbols for node in self.body.nodes)) if self.body else found)

    def arg(self, name: str, default: Any = None) -> Any:
        position = _positions(self.overload).get(name)
        return default if position is None else self.args[position]

    def copy(self, mapping: dict[Value, Any], first: Value | None = None) -> Node:
        """The same op on mapped operands, of which `first` replaces the first. Adds its results to `mapping`."""
        results = [Value(result.layout or result.kind, result.kind) for result in self.results]
        args = remap(self.args, mapping)
        node = Node(self.target, [first, *args[1:]] if first else args, results, self.attrs, self.source, self.body)
        mapping.update(zip(self.results, results))
        return node

    def copy_as_view(self, mapping: dict[Value, Any]) -> Node:
        """`copy` for a view, without the run-time values that gave its sizes: its layout says it all."""
        node = self.copy(mapping)
        if len(node.operands) > 1:
            node.target, node.args = VIEW, node.args[:1]
        return node

    def derive(self, target: Any, args: Sequence[Any], *results: Layout | Value, **attrs: Any) -> Node:
        """A new op that stands for part of this one: it inherits source line, origin and checkpoint policy."""
        inherited = {name: self.attrs[name] for name in attr.INHERITED if name in self.attrs}
        values = [result if isinstance(result, Value) else Value(result) for result in results]
        return Node(target, args, values, inherited | attrs, self.source)

    def __repr__(self) -> str:
        return f"<{self.name} at {self.source}>"


@dataclass(eq=False)
class Graph:
    """A function, or the body of a group. Outputs are values, or constants such as None."""

    args: list[Value]
    nodes: list[Node]
    outputs: list[Any]
    attrs: dict[str, Any] = field(default_factory=dict)

    def values(self) -> Iterator[Value]:
        yield from self.args
        for node in self.nodes:
            yield from node.results

    def returned(self) -> list[Value]:
        return [output for output in self.outputs if isinstance(output, Value)]

    def copy(self) -> Graph:
        mapping = {arg: Value(arg.layout or arg.kind, arg.kind, arg.attrs) for arg in self.args}
        args = list(mapping.values())
        nodes = [node.copy(mapping) for node in self.nodes]
        return Graph(args, nodes, remap(self.outputs, mapping), dict(self.attrs))


@dataclass(eq=False)
class Module:
    functions: dict[str, Graph]
    target: Target = field(default_factory=Target)
    # The fields of `Options` that the passes run with.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    def called(self) -> dict[str, Graph]:
        """The functions that other functions call."""
        names = {name for function in self.functions.values() for node in function.nodes for name in node.callees}
        return {name: function for name, function in self.functions.items() if name in names}

    def copy(self) -> Module:
        return self.with_functions({name: function.copy() for name, function in self.functions.items()})

    def with_functions(self, functions: dict[str, Graph]) -> Module:
        return Module(functions, self.target, self.options)


def matmul_overload(node: Node) -> Any:
    left, _, summand = node.args
    name = (("mm", "addmm"), ("bmm", "baddbmm"))[left.layout.rank > 2][summand is not None]
    return overload_named(f"aten.{name}.{'default' if left.layout.dtype == node.result.layout.dtype else 'dtype'}")


def new_journal() -> Value:
    """It grows as the program runs, so its type gives it no size."""
    return Value(Layout.contiguous([0], torch.uint8, "cpu"), "journal")


def leaves(args: Iterable[Any]) -> list[Any]:
    """Arguments with lists flattened: the op's operands, in the order that `updates` and `writes` count them."""
    flat: list[Any] = []
    for arg in args:
        if type(arg) is list:
            flat += leaves(arg)
        else:
            flat.append(arg)
    return flat


def remap(args: Iterable[Any], mapping: Mapping[Value, Any]) -> list[Any]:
    return [mapping.get(a, a) if type(a) is Value else remap(a, mapping) if type(a) is list else a for a in args]


def frozen(arg: Any, of_value: Callable[[Value], Any]) -> Any:
    """A hashable form of an argument that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(arg) is Value:
        return of_value(arg)
    if type(arg) is list:
        return tuple([frozen(item, of_value) for item in arg])
    return repr(arg) if isinstance(arg, (float, bool)) else arg


def producers(nodes: Iterable[Node], through: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """`nodes` and everything they depend on, following only the producers that `through` accepts."""
    found = set(nodes)
    stack = list(found)
    while stack:
        for operand in stack.pop().operands:
            if operand.node and operand.node not in found and through(operand.node):
                found.add(operand.node)
                stack.append(operand.node)
    return found


@cache
def overload_named(name: str) -> Any:
    """`aten.add.Tensor` -> the overload. A missing overload name means `default`."""
    namespace, op, *overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), op), overload[0] if overload else "default")


@cache
def _positions(overload: Any) -> dict[str, int]:
    schema = getattr(overload, "_schema", None)
    return {argument.name: position for position, argument in enumerate(schema.arguments)} if schema else {}


@cache
def _window(text: str | None, whole: Layout) -> Layout:
    return whole if text is None else Layout.parse(text, (), whole.dtype)


def overloads(names: str) -> list[Any]:
    """The overloads in a list of names, which are ATen's unless they start with `prims.`."""
    return [overload_named(name if name.startswith("prims.") else f"aten.{name}") for name in names.split()]


VIEWS = frozenset(
    [
        VIEW,
        *overloads("""
            alias.default detach.default view.default _unsafe_view.default _reshape_alias.default expand.default
            permute.default t.default transpose.int slice.Tensor select.int squeeze.default squeeze.dim squeeze.dims
            unsqueeze.default diagonal.default unfold.default as_strided.default lift_fresh.default
            prims.broadcast_in_dim.default prims.view_of.default prims.split_dim.default prims.collapse_view.default
            prims.squeeze.default prims.transpose.default
        """),
    ]
)


def _is_strided_view(node: Node) -> bool:
    """Whether the result's layout alone says which of the operand's elements it holds."""
    if node.target not in VIEWS or attr.ALIASES in node.attrs:
        return False
    return all(value.layout is not None and value.layout.opaque is None for value in (node.args[0], node.result))


def type_name(type_: Any) -> str:
    """Of a type in an op's schema, whether it is optional or not."""
    return str(type_.getElementType() if isinstance(type_, torch.OptionalType) else type_)


def cast_arguments(value: Value, dtype: torch.dtype) -> list[Any]:
    """Those of an `aten._to_copy` that changes only the dtype."""
    return [value, dtype, None, None, None, False, None]
