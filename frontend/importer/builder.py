"""Appends PyTorch ops to a function in the forms that the passes know: views, updates, torch ops and calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import torch

from fusecut.dialects import facts
from fusecut.dialects.ir import attributes as attr, expr, graph
from fusecut.dialects.ir.expr import Expr
from fusecut.dialects.ir.graph import Node, Source, Value, leaves, overloads
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.mlir.writer import is_literal
from fusecut.frontend.graphs.storage import storage_of
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.torch_api.tensors import enable_python_dispatcher, pytree

aten = torch.ops.aten

SPLITS = frozenset(
    overloads("split.Tensor split_with_sizes.default unsafe_split.Tensor unsafe_split_with_sizes.default unbind.int")
)
# A copy of the first argument in which this view holds the second.
_VIEW_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
# Each returns a copy of its first argument to which its in-place form has been applied.
_SCATTERS = overloads("""
    index_put.default scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add.default
    scatter_reduce.two index_copy.default index_add.default index_reduce.default put.default
""")
_IN_PLACE = {op: graph.overload_named("_.".join(str(op).rsplit(".", 1))) for op in _SCATTERS}
_IN_PLACE[aten._unsafe_index_put.default] = aten.index_put_.default
_FILLS = dict.fromkeys(overloads("zeros.default zeros_like.default new_zeros.default zero.default"), 0)
_FILLS |= dict.fromkeys(overloads("ones.default ones_like.default new_ones.default"), 1)


def is_native(op: Any) -> bool:
    """Whether the builder has a form for `op` that the passes understand."""
    return op in facts.FACTS or any(op in table for table in (SPLITS, _VIEW_SCATTERS, _IN_PLACE, _FILLS))


def plain(tree: Any) -> Any:
    """`tree` with FX's immutable containers replaced by lists and dicts."""
    if isinstance(tree, list) or type(tree) in (tuple, torch.Size):
        return (list if isinstance(tree, list) else tuple)(plain(item) for item in tree)
    return {key: plain(item) for key, item in tree.items()} if isinstance(tree, dict) else tree


@cache
def _parameters(op: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def _listed(arg: Any) -> Any:
    return [_listed(item) for item in arg] if isinstance(arg, list | tuple) else arg


def in_schema_order(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return _listed([*args, *(kwargs.get(name, default) for name, default in _parameters(op)[len(args) :])])


class _Hole:
    """The place of an operand."""


class Captured:
    """A callable with its fixed arguments. It takes the others by position and returns a flat list."""

    def __init__(self, function: Callable[..., Any], tree: Any, results: int) -> None:
        self.function, self.tree, self.results = function, _with_holes(tree), results
        self.fill = _filler(self.tree, count())

    def __reduce__(self) -> tuple:
        return Captured, (self.function, self.tree, self.results)

    def __call__(self, *operands: Any) -> list[Any]:
        args, kwargs = self.fill(operands)
        results = self.function(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            return [results]
        return pytree.tree_leaves(results) if self.results else []


def _operands(tree: Any) -> list[Any]:
    if type(tree) in (list, tuple, dict):
        return [operand for item in (tree.values() if type(tree) is dict else tree) for operand in _operands(item)]
    return [tree] if isinstance(tree, Value | Expr | _Hole) else []


def _with_holes(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _with_holes(item) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(_with_holes, tree))
    return _Hole() if isinstance(tree, Value | Expr) else tree


def _filler(tree: Any, positions: count[int]) -> Callable[[Sequence[Any]], Any]:
    """A function that rebuilds `tree` around new operands."""
    if isinstance(tree, _Hole):
        position = next(positions)
        return lambda operands: operands[position]
    if not _operands(tree):
        return lambda operands: tree
    if type(tree) is dict:
        named = [(key, _filler(item, positions)) for key, item in tree.items()]
        return lambda operands: {key: fill(operands) for key, fill in named}
    container, fills = type(tree), [_filler(item, positions) for item in tree]
    return lambda operands: container([fill(operands) for fill in fills])


class Appender:
    """Methods take the op's example result, and return values in the same structure."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.nodes: list[Node] = []
        self.known: dict[Value, Any] = {}
        # For the ops that follow.
        self.attrs: dict[str, Any] = {}
        self.source: Source | None = None

    def new(self, example: Any) -> Value:
        value = self.examples.value(example)
        self.known[value] = example
        return value

    def example(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self.example(item) for item in arg]
        return self.known[arg] if isinstance(arg, Value) else self.examples.sym_int(arg) if type(arg) is Expr else arg

    def add(self, target: Any, args: Sequence[Any], results: Sequence[Value], **attrs: Any) -> Node:
        if target in (graph.UPDATE, aten.sum.dim_IntList) and torch.are_deterministic_algorithms_enabled():
            attrs[attr.DETERMINISTIC] = True
        self.nodes.append(node := Node(target, args, results, self.attrs | attrs, self.source))
        return node

    def constant(self, captured: Any, example: Any) -> Value:
        return self.add(graph.CONSTANT, [], [self.new(example)], object=self.examples.number(captured)).result

    def op(self, op: Any, args: list[Any], example: Any) -> Any:
        """`args` are in schema order."""
        representable = all(isinstance(leaf, Value) or is_literal(leaf) for leaf in leaves(args))
        if (op.namespace not in ("aten", "prims") and op not in facts.FACTS) or not representable:
            return self.schema_call(op, args, example)
        if (special := self._special(op, args, example)) is not None:
            return special
        results, attrs = self._results(leaves(args), example) if op._schema.returns else ([], {})
        if op in graph.VIEWS:
            attrs = {attr.ALIASES: (0,)}
        self.add(op, args, results, **attrs)
        return self._shaped(results, example)

    def _special(self, op: Any, args: list[Any], example: Any) -> Any:
        if op in _FILLS:
            return self.full(_FILLS[op], example)
        if op is aten._to_copy.default and not isinstance(args[0], Value):  # `vmap` converts a number so
            return self.full(args[0], example)
        if not args or not isinstance(args[0], Value) or not args[0].layout or args[0].layout.opaque is not None:
            return None
        if op is aten.as_strided.default:
            return self._strided_view(args, example)
        if op in graph.VIEWS:
            return self.view(args[0], example, op, args)
        if op in SPLITS:
            pieces = [self._view_layout(args[0], piece) for piece in example]
            if all(piece.opaque is None for piece in pieces):
                return [self.view(args[0], piece) for piece in example]
        elif (op in _IN_PLACE or op in _VIEW_SCATTERS) and self.examples.layout(example).opaque is None:
            if op in _IN_PLACE:
                return self.update(_IN_PLACE[op], args, example)
            return self._view_scatter(_VIEW_SCATTERS[op], args, example)
        return None

    def full(self, fill: Any, example: torch.Tensor) -> Value | None:
        layout = self.examples.layout(example)
        if layout.opaque is not None or not is_literal(layout.dtype):
            return None
        args = [list(layout.sizes), fill, layout.dtype, None, example.device, None]
        return self.add(aten.full.default, args, [self.new(example)]).result

    def _view_layout(self, base: Value, example: torch.Tensor) -> Layout:
        return self.examples.layout(example, example.storage_offset() - self.known[base].storage_offset())

    def view(self, base: Value, example: Any, op: Any = graph.VIEW, args: Sequence[Any] = ()) -> Value | None:
        layout = self._view_layout(base, example) if storage_of(example) else self.examples.layout(example)
        if layout.opaque is not None:
            return None
        value = self.add(op, args or [base], [Value(layout)]).result
        self.known[value] = example
        return value

    def same(self, value: Value, example: torch.Tensor) -> Value:
        """A view of all of `value`, where tracing has a copy."""
        if value.layout.opaque is not None:
            return value
        view = self.add(graph.VIEW, [value], [Value(value.layout.at(0))]).result
        self.known[view] = example
        return view

    def _strided_view(self, args: list[Any], example: torch.Tensor) -> Value | None:
        base, sizes, strides, offset = args
        layout = self._view_layout(base, example)
        # No guard covers the offset of an input, which an absolute offset would have to be measured from.
        if layout.opaque is not None or (offset is not None and base.root.node is None):
            return None
        start = base.offset + layout.offset
        if expr.at_most(0, start) and expr.at_most(start + layout.extent, base.root.layout.extent):
            return self.view(base, example)
        return self.call(strided_view, [base, sizes, strides, layout.offset], {}, example)

    def _view_scatter(self, view: Any, args: list[Any], example: torch.Tensor) -> Value | None:
        base, source, *where = args
        if any(isinstance(leaf, Value) for leaf in leaves(where)):
            return None
        whole = self.examples.layout(example)
        with self.examples.fake_mode, enable_python_dispatcher():
            part = view(example, *self.example(where))
        window = self.examples.layout(part, part.storage_offset() - example.storage_offset())
        inside = expr.at_most(0, window.offset) and expr.at_most(window.offset + window.extent, whole.extent)
        if window.opaque is not None or (view is aten.as_strided.default and not (inside and whole.is_dense)):
            return None
        return self.update(aten.copy_.default, [base, source, False], example, window)

    def update(self, op: Any, args: list[Any], example: torch.Tensor, window: Layout | None = None) -> Value:
        attrs: dict[str, Any] = {attr.WINDOW: window.text(with_sizes=True)} if window else {}
        return self.add(graph.UPDATE, args, [self.new(example)], op=str(op), **attrs).result

    def copy(self, value: Value, layout: Layout) -> Value:
        """The elements of `value` in new memory."""
        args = [value, layout.dtype, None, None, None, False, None]
        return self.add(aten._to_copy.default, args, [Value(replace(layout, offset=0))]).result

    def schema_call(self, op: Any, args: list[Any], example: Any) -> Any:
        if torch.Tag.needs_contiguous_strides in op.tags and not op._schema.is_mutable:
            args = pytree.tree_map_only(Value, self._contiguous, args)
        keywords = {argument.name: arg for argument, arg in zip(op._schema.arguments, args) if argument.kwarg_only}
        # A call that returns nothing is there for its effect.
        effect = facts.has_effect(Node(op, args, []))
        return self.call(op, args[: len(args) - len(keywords)], keywords, example, effect=effect)

    def _contiguous(self, value: Value) -> Value:
        if not value.layout or value.layout.opaque is not None:
            return value
        wanted = Layout.contiguous(value.layout.sizes, value.layout.dtype, value.layout.device)
        return value if value.layout.addresses_like(wanted) else self.copy(value, wanted)

    def call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        example: Any,
        name: str = "",
        updated: Mapping[int, int] | None = None,
        **marks: bool,
    ) -> Any:
        """`updated` maps each result that `function` makes by writing an operand to that operand's position.

        `marks` are boolean attributes of the op.
        """
        tree = (list(args), dict(kwargs))
        operands = _operands(tree)
        results, attrs = self._results(operands, example) if example is not None else ([], {})
        if updated:
            attrs = {attr.UPDATES: tuple(updated.get(number, -1) for number in range(len(results)))}
        attrs |= {name: True for name, is_set in marks.items() if is_set}
        name = name or (str(function) if hasattr(function, "_schema") else getattr(function, "__name__", "call"))
        number = self.examples.number(Captured(function, tree, len(results)))
        self.add(graph.CALL, operands, results, object=number, name=name, **attrs)
        return self._shaped(results, example)

    def _results(self, operands: Sequence[Any], example: Any) -> tuple[list[Value], dict[str, Any]]:
        found = [example] if isinstance(example, torch.Tensor) else pytree.tree_leaves(example)
        owners = {storage_of(self.known.get(arg)): i for i, arg in enumerate(operands) if isinstance(arg, Value)}
        aliases = tuple(-1 if (storage := storage_of(each)) is None else owners.get(storage, -1) for each in found)
        return [self.new(each) for each in found], {attr.ALIASES: aliases} if max(aliases, default=-1) >= 0 else {}

    def _shaped(self, results: list[Value], example: Any) -> Any:
        if not results or isinstance(example, torch.Tensor):
            return results[0] if results else example
        found, structure = pytree.tree_flatten(example)
        return pytree.tree_unflatten([None if e is None else r for r, e in zip(results, found)], structure)


def strided_view(base: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """`as_strided` with the offset counted from `base`, whose own offset may differ from the traced one."""
    return base.as_strided(sizes, strides, base.storage_offset() + offset)
